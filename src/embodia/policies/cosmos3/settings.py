"""This module plugs Cosmos3 into Embodia.

Each method imports its code when it is called, so that reading a recipe loads neither torch nor diffusers.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self

from embodia.datasets.windows import Windows
from embodia.embodiment import Embodiment
from embodia.errors import Check
from embodia.policies import Policy, PolicySpec, Precision, WorldModel
from embodia.policies.base_model import BaseModelRef
from embodia.policies.cosmos3.config import MODEL_FILES, Cosmos3Config
from embodia.policies.workload import DecisionCost, Workload

if TYPE_CHECKING:
    import torch


class Cosmos3Settings(Cosmos3Config):
    """This class is the `cosmos3` kind of policy. `PolicySettings` describes its methods."""

    BUILT_IN_MODELS = ("tiny", "tiny-trained-vae")
    PRETRAINED_FILES = MODEL_FILES
    REINFORCEMENT_KEYS = ("lora_rank", "action_lr_factor")

    def define(self, model: str | PolicySpec, data: Sequence[Windows], run: Path) -> PolicySpec:
        from embodia.policies.cosmos3.define import define

        return define(self, model, data, run)

    def workload(
        self,
        model: str | PolicySpec,
        data: Sequence[Windows] | Embodiment,
        dtype: torch.dtype,
        compiled: bool,
    ) -> Workload:
        from embodia.policies.cosmos3.workload import estimate

        return estimate(self, model, data, dtype, compiled)

    def build(self, spec: PolicySpec, dtype: torch.dtype) -> Policy:
        from embodia.policies.cosmos3.exploring import ExploringCosmos3

        return ExploringCosmos3(self, spec, dtype)

    def for_reinforcement(self) -> Self:
        return self.model_copy(update={"reset_action_heads": False})

    def decision_cost(
        self, model: str | PolicySpec, embodiment: Embodiment, dtype: torch.dtype, compiled: bool
    ) -> DecisionCost:
        from embodia.policies.cosmos3.decision_cost import estimate

        return estimate(self, model, embodiment, dtype, compiled)

    def export(self, spec: PolicySpec, robot: int, library: str, out: Path) -> None:
        from embodia.policies.cosmos3.interop import to_diffusers, to_lerobot

        if library == "lerobot":
            to_lerobot.export(self, spec, spec.robots[robot], out)
        else:
            to_diffusers.export(self, spec, out)

    def world_model(self, spec: PolicySpec, robot: int) -> WorldModel:
        from embodia.policies.cosmos3.world_model import Cosmos3WorldModel

        return Cosmos3WorldModel(self, spec.robots[robot])

    @classmethod
    def find_pretrained(cls, folder: Path) -> Mapping[Path, int | None]:
        return {folder: None} if (folder / "transformer").is_dir() else {}

    @classmethod
    def from_pretrained(cls, folder: Path, embodiment: Embodiment | None) -> PolicySpec | None:
        if not cls.find_pretrained(folder):
            return None
        from embodia.policies.cosmos3.interop import from_diffusers

        return from_diffusers.describe(folder, embodiment)

    def pretrained_precision(self, spec: PolicySpec) -> Precision:
        from embodia.policies.cosmos3.interop import from_diffusers

        return from_diffusers.precision(spec.base.folder())

    @classmethod
    def check_model(cls, model: BaseModelRef | Path) -> Iterator[Check]:
        from embodia.policies.cosmos3.interop.checks import check_model

        if not isinstance(model, BaseModelRef):
            model = BaseModelRef.find(str(model), MODEL_FILES)
        return check_model(model.folder())
