"""This module matches the policies under evaluation to the simulators' robots, before any work starts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from embodia.checkpoints.policy_ref import PolicyRef, StoredPolicy
from embodia.datasets.orientations import HOW_TO_STATE
from embodia.embodiment import Embodiment
from embodia.errors import InputError
from embodia.platform import progress
from embodia.policies.conversion import Conversion
from embodia.simulators.hints import hint

if TYPE_CHECKING:
    from embodia.datasets.dataset import Dataset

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
    conversions: Sequence[str] = ()  # in words, between the policy and what it is scored on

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
    def of(
        cls, policy: PolicyRef, simulated: Mapping[str, Embodiment], options: Mapping[str, Any] | None = None
    ) -> Self:
        """Match a policy to the robot of each task, or refuse it. `options` are those of the simulators."""
        robots = matching_robots(policy.name, policy.embodiments, simulated, options)
        conversions = dict.fromkeys(
            phrase
            for task, (_, embodiment) in robots.items()
            for phrase in Conversion(embodiment, simulated[task]).describe()
        )
        return cls(policy.name, policy.identity, policy.step, robots, policy, conversions=list(conversions))

    @classmethod
    def on_data(cls, policy: PolicyRef, dataset: "Dataset") -> Self:
        """Match a policy to a data set's robot, under the data set's name, or refuse it."""
        recorded = dataset.embodiment
        fix = "Give data of the robot that it was trained for."
        index, embodiment = matching_robot(
            policy.name, policy.embodiments, str(dataset.root), recorded, fix, converted=True
        )
        # A data set that does not say is taken as upright, but no picture is flipped on that guess.
        for name, (_, wanted) in embodiment.flips(recorded).items():
            if name not in recorded.orientations:
                raise InputError(
                    f"{policy.name} takes the pictures of {name} {wanted}, and {dataset.root} does not say "
                    f"how its own lie. To say so, {HOW_TO_STATE}."
                )
        for name in _stated_by_one(embodiment, recorded):
            silent = dataset.root if name in embodiment.orientations else policy.name
            progress.say(
                f"warning: {silent} does not say how the pictures of {name} lie, so none is flipped."
            )
        conversions = Conversion(embodiment, recorded).describe()
        robots = {dataset.name: (index, embodiment)}
        return cls(policy.name, policy.identity, policy.step, robots, policy, conversions=conversions)


def matching_robots(
    name: str,
    embodiments: Mapping[int, Embodiment],
    simulated: Mapping[str, Embodiment],
    options: Mapping[str, Any] | None = None,
) -> dict[str, tuple[int, Embodiment]]:
    """Return, for each task, which of a policy's embodiments drives its simulated robot."""
    return {
        task: simulated_robot(name, embodiments, task, robot, options) for task, robot in simulated.items()
    }


def simulated_robot(
    name: str,
    embodiments: Mapping[int, Embodiment],
    task: str,
    robot: Embodiment,
    options: Mapping[str, Any] | None,
    fix: str = _OTHER_SUITE,
) -> tuple[int, Embodiment]:
    """Return what `matching_robot` does, for a policy that will see the pictures of a simulator.

    A simulator states its orientation only if policies differ in it, and they must then state theirs.
    """
    index, embodiment = matching_robot(name, embodiments, task, robot, fix, converted=True, options=options)
    unstated = [camera for camera in _stated_by_one(embodiment, robot) if camera in robot.orientations]
    if unstated:
        raise InputError(
            f"{name} does not say how it takes the pictures of {', '.join(unstated)}, and policies for "
            f"{task} differ in that. Add --card with the data set that it was trained on, or with a card "
            "that gives each camera's `orientation`."
        )
    return index, embodiment


def matching_robot(
    name: str,
    embodiments: Mapping[int, Embodiment],
    target: str,
    robot: Embodiment,
    fix: str = _OTHER_SUITE,
    *,
    converted: bool = False,
    options: Mapping[str, Any] | None = None,
) -> tuple[int, Embodiment]:
    """Return the one of a policy's `embodiments` that can drive `robot`, with its index.

    `converted` promises that the caller applies a `Conversion`. If none fits, raise an error that says how
    the nearest differs from `target`, and ends in `fix`. If `target` is a simulator's task and its `options`
    are given, the error ends in the options that mend the difference, where there are any.
    """
    misfits = {
        index: embodiment.misfits(robot, converted=converted) for index, embodiment in embodiments.items()
    }

    def distance(index: int) -> tuple[int, int, bool]:
        embodiment = embodiments[index]
        return len(misfits[index]), len(embodiment.misfits(robot)), embodiment != robot

    # Several may fit, each with a head of its own. The one that was trained for this very robot comes first.
    nearest = min(misfits, key=distance)
    if misfits[nearest]:
        if options is not None:
            fix = hint(target, options, embodiments[nearest]) or fix
        raise InputError(f"{name} does not fit {target}: {'; '.join(misfits[nearest])}. {fix}")
    return nearest, embodiments[nearest]


def _stated_by_one(policy: Embodiment, robot: Embodiment) -> list[str]:
    """Return the policy's cameras whose orientation only one of the two states."""
    names = [camera.name for camera in policy.cameras]
    return [name for name in names if (name in policy.orientations) != (name in robot.orientations)]
