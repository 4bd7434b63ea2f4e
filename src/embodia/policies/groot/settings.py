"""This module plugs GR00T N1.5 into Embodia.

Each method imports its code when it is called, so that reading a recipe loads no torch.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from embodia.datasets.card import Card
from embodia.datasets.windows import Windows
from embodia.embodiment import Embodiment
from embodia.policies import Policy, PolicySpec, Precision
from embodia.policies.groot import folders
from embodia.policies.groot.config import GrootConfig
from embodia.policies.toolkit import Profile
from embodia.policies.workload import Workload

if TYPE_CHECKING:
    import torch


class GrootSettings(GrootConfig):
    """This class is the `groot-n15` kind of policy. `PolicySettings` describes its methods."""

    LIBRARIES = ("groot-n15",)  # Isaac-GR00T or LeRobot 0.5, whichever the starting model came from
    PRETRAINED_FILES = folders.FILES

    def define(self, model: str | PolicySpec, data: Sequence[Windows], run: Path) -> PolicySpec:
        from embodia.policies.groot.define import define

        return define(self, model, data)

    def workload(
        self,
        model: str | PolicySpec,
        data: Sequence[Windows] | Embodiment,
        dtype: torch.dtype,
        compiled: bool,
    ) -> Workload:
        from embodia.policies.groot.workload import estimate

        return estimate(self, model, data, dtype)

    def build(self, spec: PolicySpec, dtype: torch.dtype) -> Policy:
        from embodia.policies.groot.policy import GrootPolicy

        return GrootPolicy(self, spec, dtype)

    def export(self, spec: PolicySpec, robot: int, library: str, out: Path) -> None:
        from embodia.policies.groot.export import export

        export(self, spec, out)

    @classmethod
    def find_pretrained(cls, folder: Path) -> Mapping[Path, int | None]:
        return folders.models_in(folder)

    def describe_pretrained(self, folder: Path, robot: Card | Embodiment | None) -> PolicySpec | None:
        from embodia.policies.groot import pretrained

        return pretrained.describe(self, folder, robot)

    def pretrained_precision(self, spec: PolicySpec) -> Precision:
        from embodia.policies.groot import pretrained

        return pretrained.precision(spec)

    def pretrained_profile(self, spec: PolicySpec) -> Profile:
        from embodia.policies.groot import pretrained

        return pretrained.profile(spec)
