"""What the trainer and the evaluator ask of a policy. Its settings register under `embodia.policies`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from embodia.embodiment import Embodiment, Situation
from embodia.errors import InputError, unknown_name
from embodia.platform import plugins
from embodia.policies.base_model import BaseModelRef
from embodia.policies.lineage import PolicyRecord
from embodia.policies.workload import Workload
from embodia.schema import Schema

if TYPE_CHECKING:
    import numpy as np
    import torch
    from torch import Tensor, nn
    from torch.distributed import ProcessGroup

    from embodia.datasets.windows import Window, Windows, WindowShape


class Robot(Schema):
    """An embodiment that a policy was trained for."""

    name: str
    embodiment: Embodiment
    convention: dict[str, Any]  # how the policy sees it: normalisation, prompt form and the like


class PolicySpec(Schema):
    """Everything about a policy but its trained tensors."""

    type: str
    settings: dict[str, Any]
    base: BaseModelRef
    robots: tuple[Robot, ...]

    @property
    def kind(self) -> PolicySettings:
        return parse_settings(self.settings)

    def build(self, dtype: torch.dtype) -> Policy:
        return self.kind.build(self, dtype)

    def robot_named(self, name: str) -> int:
        names = [robot.name for robot in self.robots]
        if name not in names:
            raise unknown_name("embodiment", name, names)
        return names.index(name)

    def robot_for(self, embodiment: Embodiment) -> int:
        return [robot.embodiment for robot in self.robots].index(embodiment)


class Exported(Schema):
    """The side file of an export: what a program needs besides the weights to drive a robot with them."""

    FILE: ClassVar[str] = "embodia.json"

    version: int = 1
    step: int
    settings: dict[str, Any]
    robots: tuple[Robot, ...]
    checkpoint: PolicyRecord | None = None
    code: str | None = None  # the version of Embodia that exported it


class PolicySettings(Schema):
    """The `policy` section of a recipe. A kind of policy subclasses it."""

    type: str
    SPEED_KEYS: ClassVar[tuple[str, ...]] = ()  # they change no result, so a resumed run may change them
    LIBRARIES: ClassVar[tuple[str, ...]] = (
        "diffusers",
        "lerobot",
    )  # that `export` writes for; first the usual

    @property
    def window(self) -> WindowShape:
        raise NotImplementedError

    def define(self, model: str | PolicySpec, data: Sequence[Windows], run: Path) -> PolicySpec:
        """Fits the settings to a model, or an earlier policy, and to the data. Refuses what cannot train."""
        raise NotImplementedError

    def workload(
        self,
        model: str | PolicySpec,
        data: Sequence[Windows] | Embodiment,
        dtype: torch.dtype,
        compiled: bool,
    ) -> Workload:
        """What training will cost, on data sets or on unseen data of one embodiment. It loads no weights."""
        raise NotImplementedError

    def build(self, spec: PolicySpec, dtype: torch.dtype) -> Policy:
        """The policy, computing in `dtype`. It has read no weights yet."""
        raise NotImplementedError

    def export(self, spec: PolicySpec, robot: int, library: str, out: Path) -> None:
        """Writes a folder that `library` loads. The last of `spec.base.overlays` has the trained tensors."""
        raise InputError(f"A {self.type} policy cannot be exported.")


@dataclass(frozen=True)
class Unit:
    """A module that is sharded on its own, block by block."""

    root: nn.Module
    blocks: Sequence[nn.Module]
    trains: bool
    in_full_precision: Sequence[nn.Module] = ()

    def exact_parameters(self) -> set[nn.Parameter]:
        return {parameter for module in self.in_full_precision for parameter in module.parameters()}


class Policy(Protocol):
    window: WindowShape

    def units(self) -> list[Unit]: ...

    def load_for_training(
        self,
        device: torch.device,
        data: Sequence[Windows],
        seed: int,
        compiled: bool,
        sequence: ProcessGroup | None = None,
    ) -> None:
        """Fills this rank's shards from the base model. Every rank calls it.

        The ranks of `sequence` get the same samples, split the work on them, and each give the whole loss.
        """

    def parameter_groups(self) -> list[tuple[float, dict[str, nn.Parameter]]]:
        """The trainable parameters by name, in groups with a factor on the learning rate."""

    def prepare(self, robot: int, window: Window, rng: np.random.Generator) -> Any:
        """A sample, on the host. It runs in the loader's threads, and takes all randomness from `rng`."""

    def encode(self, samples: Sequence[Any]) -> list[Any]:
        """Puts a load of samples on the device and through the frozen parts. Every rank calls it."""

    def loss(self, encoded: Sequence[Any]) -> dict[str, Tensor]:
        """One value per sample under "loss", and under any other name that is worth a curve."""

    def flops(self, samples: Sequence[Any]) -> float:
        """What training on `samples` must compute, not counting recomputation."""

    def load_for_acting(
        self, device: torch.device, trained: Path | None, compiled: bool, tasks: Sequence[str] = ()
    ) -> None:
        """Loads a folder of trained tensors, if any, over the base model. Called again, it swaps only those.

        `tasks` are the texts that are known to come.
        """

    def through_adapter(self, robot: int, situation: Situation, actions: np.ndarray) -> np.ndarray:
        """What `act` would give for one episode if the model were perfect. It needs no weights."""

    def act(self, robot: int, situations: Sequence[Situation]) -> np.ndarray:
        """The actions to execute next, [episodes, steps, width], as the robot's embodiment has them."""


def parse_settings(values: Mapping[str, Any]) -> PolicySettings:
    return plugins.load("policies", str(values.get("type", "cosmos3"))).model_validate(values)
