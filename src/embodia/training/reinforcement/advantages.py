"""This module turns the rewards of episodes into advantages, which say how good each decision was."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple, Self

import numpy as np

from embodia.rollout.trajectory import Trajectory

# "success" gives 1 at an episode's first success, and ends it there. "simulator" takes the simulator's own.
Reward = Literal["success", "simulator"]

_SMALLEST_DEVIATION = 1e-6  # values that differ by less are equal but for rounding


@dataclass(frozen=True)
class Outcome:
    """An outcome is what came of one episode, without anything that the policy saw."""

    group: int  # episodes of the same scene share it
    rewards: tuple[float, ...]  # the simulator's, one a step
    starts: tuple[int, ...]  # the step at which each decision was taken
    first_success: int | None  # after how many steps
    truncated: bool  # a time limit ended it, and not the task

    @classmethod
    def of(cls, trajectory: Trajectory, group: int) -> Self:
        """Summarise a trajectory that has kept its observations."""
        starts = tuple(situation.step for situation in trajectory.observations)
        return cls(group, tuple(trajectory.rewards), starts, trajectory.first_success, trajectory.truncated)

    def chunks(self, reward: Reward) -> list[Sequence[float]]:
        """Return each decision's rewards, one for each of its actions that was executed."""
        rewards = list(self.rewards)
        if reward == "success":
            steps = self.first_success or len(rewards)
            rewards = [float(step == self.first_success) for step in range(1, steps + 1)]
        return [rewards[start:stop] for start, stop in pairwise([*self.starts, len(rewards)])]

    def total(self, reward: Reward) -> float:
        """Return the sum of the rewards."""
        return sum(map(sum, self.chunks(reward)))

    def would_go_on(self, reward: Reward) -> bool:
        """Tell whether only the time limit kept the episode from earning more."""
        return self.truncated and not (reward == "success" and self.first_success)


class Target(NamedTuple):
    """A target is what the learner is told about one decision."""

    advantage: float
    value: float  # what the critic should have predicted
    steps: int  # how many of its actions were executed; with none, nothing is learnt from it


NO_TARGET = Target(advantage=0, value=0, steps=0)


def generalised_advantages(
    rewards: Sequence[float], values: Sequence[float], discount: float, gae_lambda: float
) -> np.ndarray:
    """Return the advantages of GAE (Schulman et al. 2016). `values` ends with that after the last reward."""
    advantages = np.zeros(len(rewards))
    following = 0.0
    for index in reversed(range(len(rewards))):
        error = rewards[index] + discount * values[index + 1] - values[index]
        following = error + discount * gae_lambda * following
        advantages[index] = following
    return advantages


def standardised(values: Sequence[float] | np.ndarray) -> np.ndarray:
    """Shift and scale values to a mean of 0 and a deviation of 1. Equal values all become 0."""
    values = np.asarray(values, float)
    if not len(values) or values.std() < _SMALLEST_DEVIATION:
        return np.zeros_like(values)
    return (values - values.mean()) / values.std()


def critic_targets(
    outcomes: Sequence[Outcome],
    values: Sequence[np.ndarray],
    reward: Reward,
    discount: float,
    gae_lambda: float,
) -> list[list[Target]]:
    """Return PPO's targets, whose advantages are standardised over all episodes.

    `values` has the critic's value of each decision, and then that of a truncated episode's last observation.
    """
    raw_targets = []
    for outcome, estimates in zip(outcomes, values, strict=True):
        executed = [chunk for chunk in outcome.chunks(reward) if chunk]
        last_value = estimates[len(executed)] if outcome.would_go_on(reward) else 0
        baseline = [*map(float, estimates[: len(executed)]), float(last_value)]
        advantages = generalised_advantages(
            [sum(chunk) for chunk in executed], baseline, discount, gae_lambda
        )
        raw_targets.append(list(map(Target, advantages, advantages + baseline[:-1], map(len, executed))))

    scaled = iter(standardised([target.advantage for episode in raw_targets for target in episode]))
    return [
        [target._replace(advantage=next(scaled)) for target in episode]
        + [NO_TARGET] * (len(outcome.starts) - len(episode))
        for outcome, episode in zip(outcomes, raw_targets, strict=True)
    ]


def group_advantages(outcomes: Sequence[Outcome], reward: Reward) -> np.ndarray:
    """Return GRPO's advantage of each episode: its total reward, standardised within its group."""
    totals = np.array([outcome.total(reward) for outcome in outcomes])
    groups = np.array([outcome.group for outcome in outcomes])
    advantages = np.zeros(len(outcomes))
    for group in np.unique(groups):
        advantages[groups == group] = standardised(totals[groups == group])
    return advantages


def group_targets(outcomes: Sequence[Outcome], reward: Reward) -> list[list[Target]]:
    """Return GRPO's targets, in which all decisions of an episode share its advantage."""
    return [
        [Target(advantage, value=0, steps=len(chunk)) for chunk in outcome.chunks(reward)]
        for outcome, advantage in zip(outcomes, group_advantages(outcomes, reward), strict=True)
    ]
