"""This module plugs RDT into Embodia.

Each method imports its code when it is called, so that reading a recipe loads neither torch nor transformers.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from embodia.datasets.card import Card
from embodia.datasets.windows import Windows
from embodia.embodiment import Embodiment
from embodia.policies import Policy, PolicySpec, Precision
from embodia.policies.rdt.architecture import FILES, TINY, is_model
from embodia.policies.rdt.config import RdtConfig
from embodia.policies.workload import Workload

if TYPE_CHECKING:
    import torch

_CHECKPOINT = "checkpoint-"  # the authors' trainer puts the step behind it


class RdtSettings(RdtConfig):
    """This class is the `rdt` kind of policy. `PolicySettings` describes its methods."""

    LIBRARIES = ("rdt",)
    SINGLE_ROBOT_LIBRARIES = ()
    BUILT_IN_MODELS = (TINY,)
    PRETRAINED_FILES = FILES

    def define(self, model: str | PolicySpec, data: Sequence[Windows], run: Path) -> PolicySpec:
        from embodia.policies.rdt.define import define

        return define(self, model, data, run)

    def workload(
        self,
        model: str | PolicySpec,
        data: Sequence[Windows] | Embodiment,
        dtype: torch.dtype,
        compiled: bool,
    ) -> Workload:
        from embodia.policies.rdt.define import workload

        return workload(self, model, data, dtype)

    def build(self, spec: PolicySpec, dtype: torch.dtype) -> Policy:
        from embodia.policies.rdt.policy import RdtPolicy

        return RdtPolicy(self, spec, dtype)

    def export(self, spec: PolicySpec, robot: int, library: str, out: Path) -> None:
        from embodia.policies.rdt import folders

        folders.export(self, spec.base, out)

    def pretrained_precision(self, spec: PolicySpec) -> Precision:
        from embodia.policies.rdt import folders

        return folders.stored_precision(spec.base)

    @classmethod
    def find_pretrained(cls, folder: Path) -> Mapping[Path, int | None]:
        """List the checkpoints in an output of the authors' trainer, and then its final model."""
        steps = {
            path: _step_of(path) for path in folder.glob(f"{_CHECKPOINT}*") if _step_of(path) is not None
        }
        in_order = [*sorted(steps, key=lambda path: steps[path] or 0), folder]
        return {path: _step_of(path) for path in in_order if is_model(path)}

    def describe_pretrained(self, folder: Path, robot: Card | Embodiment | None) -> PolicySpec | None:
        from embodia.policies.rdt import folders

        return folders.describe(self, folder, robot.embodiment if isinstance(robot, Card) else robot)


def _step_of(folder: Path) -> int | None:
    number = folder.name.removeprefix(_CHECKPOINT)
    return int(number) if folder.name.startswith(_CHECKPOINT) and number.isdecimal() else None
