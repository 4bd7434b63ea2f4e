"""This module defines the objective `planning`, which teaches a vision-language model to name subtasks."""

from pydantic import Field, NonNegativeFloat

from embodia.policies import Policy
from embodia.training.objective import Imitation, Objective, ObjectiveSettings


class PlanningSettings(ObjectiveSettings):
    """These settings say which questions a planner learns to answer, by its answers' cross-entropy."""

    type: str = "planning"
    lag_seconds: NonNegativeFloat = 2
    """The most seconds by which a sample's list of subtasks so far lags behind its picture, so that the list
    may lack the present subtask. Make it at least the time between two questions to the planner."""

    done_seconds: NonNegativeFloat = 0.5
    """The answer is `done` in this many last seconds of an episode that is not marked as failed, and in at
    most a quarter of its last subtask. With 0, `done` is never taught."""

    near_changes: float = Field(0.3, ge=0, le=1)
    """The share of the samples that is drawn within `lag_seconds` of a change of the answer, half before the
    change and half after it."""

    cut_history: float = Field(0.2, ge=0, le=1)
    """The share of the samples that lacks some or all of the earliest subtasks so far, as happens with a
    client that keeps only a few."""

    wrong_history: float = Field(0.05, ge=0, le=1)
    """The share of the samples whose last subtask so far was given too early, so that the planner learns to
    correct itself."""

    ALWAYS_STORED = ("type",)

    def build(self, policy: Policy) -> Objective:
        return Imitation(policy)
