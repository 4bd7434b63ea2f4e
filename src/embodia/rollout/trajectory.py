"""This module defines the record of one episode in a simulator."""

from dataclasses import dataclass, field

import numpy as np

from embodia.embodiment import Situation
from embodia.realtime.plan import Plan
from embodia.simulators import Status


@dataclass
class Trajectory:
    """A trajectory holds what a policy did in one episode, and what came of it."""

    seed: int
    actions: list[np.ndarray] = field(default_factory=list)  # [action_dim] a step, as the simulator took them
    rewards: list[float] = field(default_factory=list)  # one a step
    rewarded: bool = False  # whether those are the simulator's own
    # On request, what the policy saw each time that it was asked. Each knows its step.
    observations: list[Situation] = field(default_factory=list)
    # On request, what it would have seen next in a truncated episode, from which a critic bootstraps.
    final_observation: Situation | None = None
    first_success: int | None = None  # after how many steps
    success_at_end: bool = False
    invalid_action: bool = False  # the policy gave a NaN, which ended the episode
    over: bool = False
    truncated: bool = False  # a time limit ended it, and not the task
    plan: Plan | None = None  # if a planner named its subtasks

    def add_step(self, action: np.ndarray, status: Status, end_at_success: bool = False) -> None:
        """Record an action and its outcome. A simulator without rewards gives 1 for the first success."""
        self.actions.append(action)
        is_first_success = bool(status.success) and self.first_success is None
        if is_first_success:
            self.first_success = len(self.actions)
        self.rewards.append(float(is_first_success if status.reward is None else status.reward))
        self.rewarded |= status.reward is not None
        self.success_at_end = bool(status.success)
        ends_solved = end_at_success and self.success_at_end
        self.over = bool(status.over) or ends_solved
        self.truncated = bool(status.over and status.truncated) and not ends_solved
