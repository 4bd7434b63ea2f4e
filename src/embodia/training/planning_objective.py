"""This module defines the objective `planning`, which teaches a vision-language model to name subtasks."""

from pydantic import Field, NonNegativeFloat

from embodia.policies import Policy
from embodia.training.objective import Imitation, Objective, ObjectiveSettings


class PlanningSettings(ObjectiveSettings):
    """These settings say which questions a planner learns to answer, by its answers' cross-entropy."""

    type: str = "planning"
    """With `planning`, a planner learns to name the subtask that holds at a frame."""
    lag_seconds: NonNegativeFloat = 2
    """A question lists the subtasks so far as they were at a random moment up to this many seconds earlier,
    so the list may lack the present one. Make it at least the `planner.interval` that you will act with."""
    done_seconds: NonNegativeFloat = 0.5
    """The right answer is `done` in this many last seconds of an episode that is not marked as failed, and in
    at most a quarter of its last subtask. With 0, `done` is never taught."""
    near_changes: float = Field(0.3, ge=0, le=1)
    """This share of the samples is drawn within `lag_seconds` of a change of the answer, half before the
    change and half after it."""
    cut_history: float = Field(0.2, ge=0, le=1)
    """In this share of the samples, the list of subtasks so far lacks its earliest entries or all of them, as
    with a client that keeps only a few."""
    wrong_history: float = Field(0.05, ge=0, le=1)
    """In this share of the samples, the list of subtasks so far ends with one that was given too early, so
    that the planner learns to go back."""
    ALWAYS_STORED = ("type",)

    def build(self, policy: Policy) -> Objective:
        return Imitation(policy)
