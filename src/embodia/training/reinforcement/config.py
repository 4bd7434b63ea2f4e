"""This module defines the keys that PPO and GRPO share. `settings.py` adds each one's own."""

from collections.abc import Sequence
from typing import ClassVar, Literal

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt

from embodia.training.objective import ObjectiveSettings
from embodia.training.reinforcement.advantages import Outcome, Reward, Target


class ReinforcementSettings(ObjectiveSettings):
    """These keys are common to PPO and GRPO."""

    noise: PositiveFloat = 0.2
    """The standard deviation of the noise with which the policy explores, in normalised action units. For a
    policy without normalisation these are the robot's own units, in which the default is far too much."""

    reward: Reward = "success"
    """`success` gives 1 at the first success, which ends the episode. `simulator` takes the simulator's own
    rewards, and ignores the suite's `end_at_success`."""

    epochs: PositiveInt = 3
    """The most passes that an update makes over a round's decisions."""

    clip: float = Field(0.2, gt=0, lt=1)
    """How far from 1 the ratio of an action's new and old probability may be, and still give a gradient."""

    kl_limit: PositiveFloat = 0.1
    """An update ends after the step on a minibatch whose mean KL divergence from the round's start is above
    this limit. It is in nats, summed over the values of a decision."""

    anchor: Literal["none", "policy", "demonstrations"] = "none"
    """What holds the policy near its start. `policy` adds the KL divergence from the starting policy to the
    loss, and `demonstrations` adds imitation of the data that it was trained on."""

    anchor_weight: PositiveFloat = 0.05
    """The weight of the anchor's term in the loss."""

    group_size: PositiveInt = 1
    """The number of episodes that play each scene, with different noise. GRPO compares them with each
    other."""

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
