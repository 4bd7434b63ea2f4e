"""This module defines references to policies, which are small enough to send with every request."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from embodia.checkpoints.format import Checkpoint
from embodia.embodiment import Embodiment, Orientation
from embodia.errors import InputError
from embodia.policies import PolicySettings, PolicySpec, Precision, inference
from embodia.policies.base_model import digest
from embodia.policies.profile import Profile
from embodia.policies.remote.client import ServedPolicy


@dataclass(frozen=True)
class StoredPolicy:
    """A stored policy lies in files: one of our checkpoints, or a model from elsewhere."""

    name: str
    identity: str  # of its tensors and settings; results are stored under it
    step: int | None
    past: int  # how many earlier observations it needs
    embodiments: dict[int, Embodiment]  # those that may be used, by their index in `spec.robots`
    spec: PolicySpec
    precision: Precision
    checkpoint: Checkpoint | None  # without one, the base model acts as it is
    overrides: dict[str, Any] = field(default_factory=dict)  # inference settings that differ from the files'

    @classmethod
    def of_checkpoint(cls, checkpoint: Checkpoint, embodiment: str | None = None) -> Self:
        """Refer to a checkpoint. `embodiment` names the only robot to use."""
        spec = checkpoint.spec
        return cls(
            name=str(checkpoint.path),
            identity=checkpoint.identity,
            step=checkpoint.step,
            past=spec.kind.window.past,
            embodiments=usable_embodiments(spec, embodiment),
            spec=spec,
            precision=checkpoint.manifest.precision,
            checkpoint=checkpoint,
        )

    @cached_property
    def base(self) -> str:
        """A hash that is the same for policies which differ only in their trained tensors.

        A bare base model has its own, as it brings no tensors that would replace a checkpoint's.
        """
        return digest([self.spec.model_dump(mode="json"), self.precision, self.checkpoint is None])

    def only_robot(self) -> tuple[int, Embodiment]:
        """Return the one robot to drive and its index, or ask the user to choose among several."""
        if len(self.embodiments) > 1:
            names = ", ".join(robot.name for robot in self.spec.robots)
            raise InputError(f"{self.name} drives {names}. Choose one with --embodiment.")
        [robot] = self.embodiments.items()
        return robot

    def overridden(self, overrides: Mapping[str, Any]) -> Self:
        """Apply `policy.KEY` overrides. One that changes a value also changes the identity."""
        changed = inference.changed_values(self.spec.kind, overrides)
        if not changed:
            return self
        spec = inference.with_values(self.spec, changed)
        return replace(
            self,
            identity=digest([self.identity, changed]),
            past=spec.kind.window.past,
            spec=spec,
            overrides=changed,
        )


PolicyRef = StoredPolicy | ServedPolicy


def with_orientations(policy: PolicyRef, orientations: Mapping[str, Orientation]) -> PolicyRef:
    """Give `orientations` to the cameras that state none. A change also changes the policy's identity."""
    embodiments = {index: one.with_orientations(orientations) for index, one in policy.embodiments.items()}
    if embodiments == policy.embodiments:
        return policy
    identity = digest([policy.identity, dict(orientations)])
    return replace(policy, identity=identity, embodiments=embodiments)


def describes(recorded: Embodiment | None, wanted: Embodiment) -> bool:
    """Tell whether data describes a policy's robot. The policy may use only some of the cameras."""
    if recorded is None or wanted.misfits(recorded, converted=True):
        return False
    return (wanted.state, wanted.action) == (recorded.state, recorded.action)


def recorded_profile(policy: PolicyRef | None, embodiment: Embodiment) -> Profile | None:
    """Return the profile that a checkpoint or a server keeps of the training data of one of its robots."""
    if isinstance(policy, ServedPolicy):
        return policy.profile
    if not isinstance(policy, StoredPolicy) or not policy.checkpoint:
        return None
    records = [record for training in policy.checkpoint.record.trainings() for record in training.data]
    found = [one.profile for one in records if one.profile and describes(one.embodiment, embodiment)]
    return Profile.merged(found) if found else None


@dataclass(frozen=True)
class PlannedPolicy:
    """A planned policy is still to be trained. A pipeline checks its later stages against it."""

    name: str
    settings: PolicySettings
    robots: Mapping[str, Embodiment]  # by the name that --embodiment takes

    @property
    def embodiments(self) -> dict[int, Embodiment]:
        return dict(enumerate(self.robots.values()))


def usable_embodiments(spec: PolicySpec, embodiment: str | None) -> dict[int, Embodiment]:
    """Return the robots of `spec` by their index: all of them, or the one that `embodiment` names."""
    indices = range(len(spec.robots)) if embodiment is None else [spec.robot_named(embodiment)]
    return {index: spec.robots[index].embodiment for index in indices}
