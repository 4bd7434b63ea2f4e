"""This module plugs transformers' vision-language models into Embodia.

Each method imports its code when it is called, so that reading a recipe loads neither torch nor transformers.
"""

from __future__ import annotations

from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, cast

from embodia.datasets.windows import Windows
from embodia.embodiment import Embodiment
from embodia.errors import InputError
from embodia.policies import Policy, PolicySpec, Precision
from embodia.policies.vlm.config import VlmConfig
from embodia.policies.workload import Workload

if TYPE_CHECKING:
    import torch

    from embodia.policies.planning import Planner

# Planners are tested from this version on. The rest of Embodia also takes older ones, which lack
# `transformers.distributed.expert_parallel`.
_OLDEST_TRANSFORMERS = (5, 27)


class VlmSettings(VlmConfig):
    """This class is the `planner` kind of policy. Its base classes describe its methods."""

    LIBRARIES = ("transformers",)
    SINGLE_ROBOT_LIBRARIES = ()

    def define(self, model: str | PolicySpec, data: Sequence[Windows], run: Path) -> PolicySpec:
        _require_transformers()
        from embodia.policies.vlm.define import define

        return define(self, model, data)

    def describe(self, model: str) -> PolicySpec:
        _require_transformers()
        from embodia.policies.vlm.define import describe

        return describe(self, model)

    def workload(
        self,
        model: str | PolicySpec,
        data: Sequence[Windows] | Embodiment,
        dtype: torch.dtype,
        compiled: bool,
    ) -> Workload:
        _require_transformers()
        from embodia.policies.vlm.workload import workload

        return workload(self, model, data, dtype)

    def build(self, spec: PolicySpec, dtype: torch.dtype) -> Policy:
        from embodia.policies.vlm.learning import LearningVlm

        return cast(Policy, LearningVlm(self, spec, dtype))

    def load(self, spec: PolicySpec, precision: Precision | None) -> Planner:
        _require_transformers()
        from embodia.policies.vlm.acting import ActingVlm

        return ActingVlm(self, spec.base, precision)

    def export(self, spec: PolicySpec, robot: int, library: str, out: Path) -> None:
        _require_transformers()
        from embodia.policies.vlm.export import export

        export(self, spec.base, out)


def _require_transformers() -> None:
    installed = version("transformers")
    if tuple(map(int, installed.split(".")[:2])) < _OLDEST_TRANSFORMERS:
        oldest = ".".join(map(str, _OLDEST_TRANSFORMERS))
        raise InputError(
            f"A planner needs transformers {oldest} or later, and this is {installed}. "
            f"Update it with: pip install 'transformers>={oldest},<6'"
        )
