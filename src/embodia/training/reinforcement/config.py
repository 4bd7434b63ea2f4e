"""This module defines the keys that PPO and GRPO share. `settings.py` adds each one's own."""

from collections.abc import Sequence
from typing import ClassVar, Literal

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt

from embodia.training.objective import ObjectiveSettings
from embodia.training.reinforcement.advantages import Outcome, Reward, Target


class ReinforcementSettings(ObjectiveSettings):
    """These keys are common to PPO and GRPO."""

    noise: PositiveFloat = 0.2  # the deviation of exploration, in normalised action units
    reward: Reward = "success"
    epochs: PositiveInt = 3  # the most passes over one round's decisions
    clip: float = Field(0.2, gt=0, lt=1)  # how far from 1 a probability ratio still gives a gradient
    kl_limit: PositiveFloat = 0.1  # in nats a decision; a minibatch above it ends the round's update
    # An anchor holds the policy near its start, by the KL divergence from it or by imitation of its data.
    anchor: Literal["none", "policy", "demonstrations"] = "none"
    anchor_weight: PositiveFloat = 0.05
    group_size: PositiveInt = 1  # episodes that play each scene

    ALWAYS_STORED: ClassVar[tuple[str, ...]] = (
        "type",
        "noise",
        "reward",
        "epochs",
        "clip",
        "kl_limit",
        "anchor",
        "anchor_weight",
        "group_size",
    )
    has_critic: ClassVar[bool] = False

    def informative(self, outcomes: Sequence[Outcome]) -> list[bool]:
        """Tell which episodes there is anything to learn from."""
        return [True] * len(outcomes)

    def targets(self, outcomes: Sequence[Outcome], values: Sequence[np.ndarray] | None) -> list[list[Target]]:
        """Return a target for each decision of each episode.

        `values` has a critic's value of each decision, then that of a truncated episode's last observation.
        """
        raise NotImplementedError
