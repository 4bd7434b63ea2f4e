"""This module defines what Embodia asks of a policy.

A kind of policy is a subclass of `PolicySettings`, registered in the entry-point group `embodia.policies`.
The settings define a `PolicySpec` from a base model and data, and build a `Policy` from that spec.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, Self, runtime_checkable

from embodia.embodiment import Embodiment, Situation
from embodia.errors import Check, InputError, unknown_name
from embodia.platform import plugins
from embodia.policies.base_model import BaseModelRef
from embodia.policies.lineage import PolicyRecord
from embodia.policies.profile import Profile
from embodia.policies.unit import Unit
from embodia.policies.workload import DecisionCost, Workload
from embodia.policies.world_model import WorldModel
from embodia.schema import Schema

if TYPE_CHECKING:
    import numpy as np
    import torch
    from torch import Tensor, nn
    from torch.distributed import ProcessGroup

    from embodia.datasets.card import Card
    from embodia.datasets.windows import Window, Windows, WindowShape

Precision = Literal["float32", "bfloat16"]


class Robot(Schema):
    """A robot is an embodiment that a policy was trained for, with the way in which the policy sees it."""

    name: str  # usually that of a data set that shows this robot
    embodiment: Embodiment  # what it senses, and which commands it takes
    convention: dict[str, Any]  # the policy's transform of it: normalisation, prompt form and the like
    ALWAYS_STORED = ()


class PolicySpec(Schema):
    """A spec holds everything about a policy except its trained tensors. Each checkpoint stores one."""

    type: str  # the name of the policy's kind, as in a recipe's `policy.type`
    settings: dict[str, Any]  # that kind's own keys
    base: BaseModelRef  # the weights that training started from
    robots: tuple[Robot, ...]  # those that it was trained for
    ALWAYS_STORED = ()

    @property
    def kind(self) -> PolicySettings:
        """The settings, as an instance of the plug-in's class."""
        return parse_settings(self.settings)

    def build(self, dtype: torch.dtype) -> Policy:
        """Build the policy, which computes in `dtype` and has read no weights yet."""
        return self.kind.build(self, dtype)

    def robot_named(self, name: str) -> int:
        """Return the index of the robot that a user named with --embodiment."""
        names = [robot.name for robot in self.robots]
        if name not in names:
            raise unknown_name("embodiment", name, names)
        return names.index(name)

    def robot_for(self, embodiment: Embodiment) -> int:
        """Return the index of the robot that has this embodiment. What 0.1.0 stored lacks orientations."""
        embodiments = [robot.embodiment for robot in self.robots]
        if embodiment in embodiments:
            return embodiments.index(embodiment)
        return [one.unoriented for one in embodiments].index(embodiment.unoriented)


class Exported(Schema):
    """This file lies in each export, and holds what is needed besides the weights to drive a robot."""

    FILE: ClassVar[str] = "embodia.json"  # the file's name

    version: int = 1  # the version of its format
    step: int  # the training step of the exported checkpoint
    settings: dict[str, Any]  # the keys of the policy's kind
    robots: tuple[Robot, ...]  # those that the policy was trained for
    checkpoint: PolicyRecord | None = None  # the checkpoint that was exported, and what it was made from
    code: str | None = None  # the version of Embodia that exported it


class PolicySettings(Schema):
    """These settings are the `policy` section of a recipe. Each kind of policy subclasses them.

    A subclass must implement `window`, `define`, `workload` and `build`. The other methods are optional.
    """

    type: str
    """The kind of policy: `cosmos3`, `lerobot`, `rdt`, `groot-n15`, `planner`, or the name of a plug-in."""

    # These keys change no result, so a run may change them when it resumes.
    SPEED_KEYS: ClassVar[tuple[str, ...]] = ()
    # These keys, which may be dotted, change how a policy acts and not what it learns. A run may change them
    # when it resumes, and `eval`, `serve`, `imagine` and `export` take them as --set policy.KEY=VALUE.
    INFERENCE_KEYS: ClassVar[tuple[str, ...]] = ()
    # Reinforcement learning may change these keys too, such as those that choose what trains.
    REINFORCEMENT_KEYS: ClassVar[tuple[str, ...]] = ()
    # `export` writes for these libraries, by default for the first.
    LIBRARIES: ClassVar[tuple[str, ...]] = ("diffusers", "lerobot")
    # An export for one of these libraries holds a single robot, which the user must choose.
    SINGLE_ROBOT_LIBRARIES: ClassVar[tuple[str, ...]] = ("lerobot",)
    # `define` makes these models itself, so a recipe's `model` of such a name is never a path.
    BUILT_IN_MODELS: ClassVar[tuple[str, ...]] = ()
    # `from_pretrained` gets the files of a model on the hub that match these patterns.
    PRETRAINED_FILES: ClassVar[tuple[str, ...]] = ("*",)
    # These keys say what another trainer's folder does not record. Commands take them as --set policy.KEY,
    # and pass them to `describe_pretrained`. They do nothing to our checkpoints, which record everything.
    PRETRAINED_KEYS: ClassVar[tuple[str, ...]] = ()

    @property
    def window(self) -> WindowShape:
        """The frames and actions around a time step that make up one training sample."""
        raise NotImplementedError

    def define(self, model: str | PolicySpec, data: Sequence[Windows], run: Path) -> PolicySpec:
        """Fit the settings to a base model, or to an earlier policy, and to the training data.

        Raise `InputError` for what cannot train. A base model that is made anew belongs in `run / "base"`.
        """
        raise NotImplementedError

    def workload(
        self,
        model: str | PolicySpec,
        data: Sequence[Windows] | Embodiment,
        dtype: torch.dtype,
        compiled: bool,
    ) -> Workload:
        """Estimate what training costs, on data sets or on unseen data of one robot. Load no weights."""
        raise NotImplementedError

    def build(self, spec: PolicySpec, dtype: torch.dtype) -> Policy:
        """Build the policy, which computes in `dtype` and has read no weights yet."""
        raise NotImplementedError

    def export(self, spec: PolicySpec, robot: int, library: str, out: Path) -> None:
        """Write a folder that `library` loads. The last of `spec.base.overlays` has the trained tensors."""
        raise InputError(f"A {self.type} policy cannot be exported.")

    def for_reinforcement(self) -> Self:
        """Return the settings that continue a trained policy as it is. The policy needs `Explores`."""
        raise InputError(
            f"A {self.type} policy cannot be improved by reinforcement learning, because its plug-in lacks "
            "the protocol `Explores`. Choose Cosmos3, or LeRobot's pi05 or smolvla."
        )

    def decision_cost(
        self, model: str | PolicySpec, embodiment: Embodiment, dtype: torch.dtype, compiled: bool
    ) -> DecisionCost | None:
        """Estimate what a decision of `Explores` costs. With None, it counts as a window of imitation."""
        return None

    def world_model(self, spec: PolicySpec, robot: int) -> WorldModel | None:
        """Return the policy as a world model of one of its robots, or None if it predicts no video."""
        return None

    @classmethod
    def from_pretrained(cls, folder: Path, embodiment: Embodiment | None) -> PolicySpec | None:
        """Describe the model in `folder` as a policy, or return None if it is not of this kind.

        The folder is an export, or was saved by another trainer. `embodiment` comes from --card. If the
        folder does not say which robot it drives and there is none, raise `InputError` to ask for it.
        """
        return None

    @classmethod
    def from_pretrained_with_card(cls, folder: Path, card: Card) -> PolicySpec | None:
        """Do as `from_pretrained`. Override this if the model names its inputs after the card's sources."""
        return cls.from_pretrained(folder, card.embodiment)

    def describe_pretrained(self, folder: Path, robot: Card | Embodiment | None) -> PolicySpec | None:
        """Do as `from_pretrained`, which this replaces if there are `PRETRAINED_KEYS`.

        These settings have the user's values for those keys, and the default for every other key.
        """
        raise NotImplementedError

    @classmethod
    def find_pretrained(cls, folder: Path) -> Mapping[Path, int | None]:
        """List the models of this kind in `folder`, oldest first, each with its training step if known.

        Implement this to open another trainer's whole output, or to spare the download of a whole hub model.
        Read only `config.json` files, at the top or one level down: of a hub model there may be no others.
        """
        return {}

    def pretrained_precision(self, spec: PolicySpec) -> Precision:
        """Return the precision to act in, for a spec that `from_pretrained` gave."""
        return "float32"

    @classmethod
    def check_model(cls, model: BaseModelRef | Path) -> Iterator[Check]:
        """Compare this code with the original on a model's weights, for `embodia doctor --model`."""
        yield Check("model", "absent", "This kind of policy has no check of its weights.")


class Policy(Protocol):
    """A policy trains on windows of recorded episodes, and acts in situations.

    `robot` is always an index into the spec's `robots`. To be driven in real time, a policy should also
    implement `chunks.PredictsChunks`.
    """

    window: WindowShape  # which frames and how many actions each training sample must hold

    def units(self) -> list[Unit]:
        """Return the modules to shard: one that trains, and any that are frozen."""

    def load_for_training(
        self,
        device: torch.device,
        data: Sequence[Windows],
        seed: int,
        compiled: bool,
        sequence: ProcessGroup | None = None,
    ) -> None:
        """Fill this rank's shards from the base model. Every rank calls this, after sharding.

        The ranks of `sequence` get the same samples, split the work on them, and each give the whole loss.
        """

    def parameter_groups(self) -> list[tuple[float, dict[str, nn.Parameter]]]:
        """Return the trainable parameters by name, in groups that each have a learning-rate factor."""

    def prepare(self, robot: int, window: Window, rng: np.random.Generator) -> Any:
        """Turn a window into a sample on the host, in a loader thread. Take all randomness from `rng`."""

    def encode(self, samples: Sequence[Any]) -> list[Any]:
        """Move samples to the device, and pass them through the frozen parts. Every rank calls this."""

    def loss(self, encoded: Sequence[Any]) -> dict[str, Tensor]:
        """Return the imitation loss, [samples], under "loss". Any other entry of that shape is logged."""

    def flops(self, samples: Sequence[Any]) -> float:
        """Count the operations that training on `samples` needs, without any recomputation."""

    def load_for_acting(
        self, device: torch.device, trained: Path | None, compiled: bool, tasks: Sequence[str] = ()
    ) -> None:
        """Load the base model, and over it the safetensors files in the folder `trained`, if there is one.

        A second call swaps only the trained tensors. `tasks` are the instructions that are known to come.
        """

    def through_adapter(self, robot: int, situation: Situation, actions: np.ndarray) -> np.ndarray:
        """Pass recorded actions through the transform and its inverse, which needs no weights.

        Returns [steps, action_dim] in the robot's units: what `act` would give if the model were perfect.
        """

    def act(self, robot: int, situations: Sequence[Situation]) -> np.ndarray:
        """Return the actions to execute next, [situations, steps, action_dim], in the robot's units."""


@runtime_checkable
class CountsTokens(Protocol):
    """A policy whose work grows with its instruction's length may add this, so that `serve` limits that."""

    def count_tokens(self, robot: int, task: str) -> int:
        """Count the tokens that a task adds to the prompt. Any thread may call this."""


@runtime_checkable
class KnowsTrainingData(Protocol):
    """Settings may add this if another trainer's folders hold statistics, which then limit a real robot."""

    def pretrained_profile(self, spec: PolicySpec) -> Profile:
        """Return what the model's files tell of its training data, for a spec that `from_pretrained` gave."""


def policy_types() -> dict[str, type[PolicySettings]]:
    """Load every installed kind of policy that can be imported, by the name that `policy.type` gives."""
    return plugins.load_all("policies")


def parse_settings(values: Mapping[str, Any]) -> PolicySettings:
    """Validate a recipe's `policy` section with the class that its `type` names."""
    return plugins.load("policies", str(values.get("type", "cosmos3"))).model_validate(values)
