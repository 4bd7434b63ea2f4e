"""This module matches the policies under evaluation to the simulators' robots, before any work starts."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from embodia.checkpoints.policy_ref import PolicyRef, StoredPolicy
from embodia.embodiment import Embodiment
from embodia.errors import InputError

Cell = tuple[str, str]  # a task and a variation

_OTHER_SUITE = "Choose a suite with its robot, or train on recordings from this one."


@dataclass(frozen=True)
class EvalPolicy:
    """This is one subject of an evaluation: a `policy`, or else `recorded` actions to replay."""

    name: str
    identity: str
    step: int | None
    robots: Mapping[str, tuple[int, Embodiment]]  # by task: the index and embodiment of the policy's robot
    policy: PolicyRef | None = None
    recorded: Mapping[Cell, Mapping[int, np.ndarray]] = field(default_factory=dict)  # by scene seed

    @property
    def run(self) -> Path | None:
        """The training run that the policy is a checkpoint of, if any."""
        checkpoint = self.policy.checkpoint if isinstance(self.policy, StoredPolicy) else None
        return checkpoint.path.parent.parent if checkpoint else None

    @property
    def overrides(self) -> dict[str, Any]:
        """The inference settings that differ from those in the policy's files."""
        return self.policy.overrides if isinstance(self.policy, StoredPolicy) else {}

    @classmethod
    def of(cls, policy: PolicyRef, simulated: Mapping[str, Embodiment]) -> Self:
        """Match a policy to the robot of each task, or refuse it."""
        robots = matching_robots(policy.name, policy.embodiments, simulated)
        return cls(policy.name, policy.identity, policy.step, robots, policy)


def matching_robots(
    name: str, embodiments: Mapping[int, Embodiment], simulated: Mapping[str, Embodiment]
) -> dict[str, tuple[int, Embodiment]]:
    """Return, for each task, which of a policy's embodiments drives its simulated robot."""
    return {task: matching_robot(name, embodiments, task, robot) for task, robot in simulated.items()}


def matching_robot(
    name: str, embodiments: Mapping[int, Embodiment], target: str, robot: Embodiment, fix: str = _OTHER_SUITE
) -> tuple[int, Embodiment]:
    """Return the one of a policy's `embodiments` that can drive `robot`, with its index.

    If none can, raise an error that says how the nearest differs from `target`, and ends in `fix`.
    """
    misfits = {index: embodiment.misfits(robot) for index, embodiment in embodiments.items()}
    # Several may fit, each with a head of its own. The one that was trained for this very robot comes first.
    nearest = min(misfits, key=lambda index: (len(misfits[index]), embodiments[index] != robot))
    if misfits[nearest]:
        raise InputError(f"{name} does not fit {target}: {'; '.join(misfits[nearest])}. {fix}")
    return nearest, embodiments[nearest]
