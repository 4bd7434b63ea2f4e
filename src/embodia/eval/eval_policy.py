"""What is evaluated, matched to the simulators' robots before any work starts."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from embodia.checkpoints.loading import PolicyRef, StoredPolicy
from embodia.embodiment import Embodiment
from embodia.errors import InputError

Cell = tuple[str, str]  # a task and a variation

_OTHER_SUITE = "Choose a suite with its robot, or train on recordings from this one."


@dataclass(frozen=True)
class EvalPolicy:
    """A policy, or else recorded actions."""

    name: str
    identity: str
    step: int | None
    robots: Mapping[str, tuple[int, Embodiment]]  # by task: which of its embodiments drives it
    policy: PolicyRef | None = None
    recorded: Mapping[Cell, Mapping[int, np.ndarray]] = field(default_factory=dict)  # by scene seed

    @property
    def run(self) -> Path | None:
        """The training run that it is part of."""
        checkpoint = self.policy.checkpoint if isinstance(self.policy, StoredPolicy) else None
        return checkpoint.path.parent.parent if checkpoint else None


def enter(policy: PolicyRef, simulated: Mapping[str, Embodiment]) -> EvalPolicy:
    robots = {
        task: fitting(policy.name, policy.embodiments, task, robot) for task, robot in simulated.items()
    }
    return EvalPolicy(policy.name, policy.identity, policy.step, robots, policy)


def fitting(
    name: str, embodiments: Mapping[int, Embodiment], target: str, robot: Embodiment, fix: str = _OTHER_SUITE
) -> tuple[int, Embodiment]:
    """The one of `embodiments` that can drive `robot`."""
    misfits = {number: embodiment.misfits(robot) for number, embodiment in embodiments.items()}
    nearest = min(misfits, key=lambda number: len(misfits[number]))
    if misfits[nearest]:
        raise InputError(f"{name} does not fit {target}: {'; '.join(misfits[nearest])}. {fix}")
    return nearest, embodiments[nearest]
