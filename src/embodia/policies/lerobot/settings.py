"""This module plugs LeRobot's policies into Embodia.

Each method imports its code when it is called, so that reading a recipe loads neither torch nor LeRobot.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self

from embodia.datasets.card import Card
from embodia.datasets.windows import Windows, WindowShape
from embodia.embodiment import Embodiment
from embodia.errors import InputError
from embodia.policies import Policy, PolicySpec
from embodia.policies.lerobot import folders
from embodia.policies.lerobot.config import LeRobotConfig
from embodia.policies.profile import Profile
from embodia.policies.workload import DecisionCost, Workload

if TYPE_CHECKING:
    import torch

_EXPLORING = ("pi05", "smolvla")  # the policies that reinforcement learning takes


class LeRobotSettings(LeRobotConfig):
    """This class is the `lerobot` kind of policy. `PolicySettings` describes its methods."""

    LIBRARIES = ("lerobot",)
    BUILT_IN_MODELS = ("new",)
    PRETRAINED_FILES = folders.FILES
    REINFORCEMENT_KEYS = ("config.freeze_vision_encoder", "config.train_expert_only")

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
        from embodia.policies.lerobot.exploring import ExploringLeRobot
        from embodia.policies.lerobot.policy import LeRobotPolicy

        kind = ExploringLeRobot if self.name in _EXPLORING else LeRobotPolicy
        return kind(self, spec, dtype)

    def for_reinforcement(self) -> Self:
        if self.name not in _EXPLORING:
            raise InputError(
                f"LeRobot's {self.name} cannot be improved by reinforcement learning. Choose Cosmos3, or one "
                f"of LeRobot's flow policies {' and '.join(_EXPLORING)}."
            )
        return self

    def decision_cost(
        self, model: str | PolicySpec, embodiment: Embodiment, dtype: torch.dtype, compiled: bool
    ) -> DecisionCost:
        from embodia.policies.lerobot.define import decision_cost

        return decision_cost(self, model, embodiment, dtype)

    def export(self, spec: PolicySpec, robot: int, library: str, out: Path) -> None:
        from embodia.policies.lerobot.library import export

        export(self.name, self.config, spec.base, out)

    def pretrained_profile(self, spec: PolicySpec) -> Profile:
        from embodia.policies.lerobot import from_lerobot, library

        return from_lerobot.profile(library.configure(self.name, self.config), spec)

    @classmethod
    def find_pretrained(cls, folder: Path) -> Mapping[Path, int | None]:
        found = folders.policies_in(folder)
        return {policy: folders.step_of(policy) for policy in found if not folders.is_dropped(policy)}

    @classmethod
    def from_pretrained(cls, folder: Path, embodiment: Embodiment | None) -> PolicySpec | None:
        return _describe(folder, embodiment, {})

    @classmethod
    def from_pretrained_with_card(cls, folder: Path, card: Card) -> PolicySpec | None:
        return _describe(folder, card.embodiment, {camera.source: camera.name for camera in card.cameras})


def _describe(folder: Path, embodiment: Embodiment | None, cameras: Mapping[str, str]) -> PolicySpec | None:
    if not folders.is_policy(folder):
        return None
    from embodia.policies.lerobot import from_lerobot

    return from_lerobot.describe(folder, embodiment, cameras)
