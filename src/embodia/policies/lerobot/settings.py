"""The `policy` section of a recipe that trains one of LeRobot's policies."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import Field, PositiveInt

from embodia.datasets.windows import Windows, WindowShape
from embodia.embodiment import Embodiment
from embodia.policies import Policy, PolicySettings, PolicySpec
from embodia.policies.augment_settings import Augment
from embodia.policies.workload import Workload

if TYPE_CHECKING:
    import torch


class LeRobotSettings(PolicySettings):
    type: str = "lerobot"
    name: str  # what LeRobot calls the policy's type
    config: dict[str, Any] = Field(default_factory=dict)  # keys of its configuration; in a spec, all of them
    view_size: tuple[PositiveInt, PositiveInt] | None = None  # height and width of each camera's picture
    augment: Augment = False
    LIBRARIES = ("lerobot",)

    @property
    def window(self) -> WindowShape:
        from embodia.policies.lerobot import library, transform

        return transform.Offsets.of(library.configure(self.name, self.config)).window

    def define(self, model: str | PolicySpec, data: Sequence[Windows], run: Path) -> PolicySpec:
        from embodia.policies.lerobot.define import define

        return define(self, model, data, run)

    def workload(
        self,
        model: str | PolicySpec,
        data: Sequence[Windows] | Embodiment,
        dtype: torch.dtype,
        compiled: bool,
    ) -> Workload:
        from embodia.policies.lerobot.define import workload

        return workload(self, model, data, dtype)

    def build(self, spec: PolicySpec, dtype: torch.dtype) -> Policy:
        from embodia.policies.lerobot.policy import LeRobotPolicy

        return LeRobotPolicy(self, spec, dtype)

    def export(self, spec: PolicySpec, robot: int, library: str, out: Path) -> None:
        from embodia.policies.lerobot.library import export

        export(self.name, self.config, spec.base, out)
