"""This module defines the objective `planning`, which teaches a vision-language model to name subtasks."""

from pydantic import Field, NonNegativeFloat

from embodia.policies import Policy
from embodia.training.objective import Imitation, Objective, ObjectiveSettings


class PlanningSettings(ObjectiveSettings):
    """These settings say which questions a planner learns to answer, by its answers' cross-entropy."""

    type: str = "planning"
    lag_seconds: NonNegativeFloat = 2  # the most by which the subtasks so far lag behind the picture
    done_seconds: NonNegativeFloat = 0.5  # the end of an episode, whose answer is "done"; 0 never teaches it
    # These are shares of the training samples.
    near_changes: float = Field(0.3, ge=0, le=1)  # come from just before or after a change of the answer
    cut_history: float = Field(0.2, ge=0, le=1)  # lack some or all of the earliest subtasks so far
    wrong_history: float = Field(0.05, ge=0, le=1)  # end with a subtask that was given too early
    ALWAYS_STORED = ("type",)

    def build(self, policy: Policy) -> Objective:
        return Imitation(policy)
