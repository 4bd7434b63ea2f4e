"""This module plugs PPO and GRPO into Embodia. Reading a recipe that names them loads no torch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from pydantic import Field, PositiveFloat

from embodia.errors import InputError
from embodia.policies import Policy
from embodia.policies.exploring import Explores
from embodia.training.reinforcement import advantages
from embodia.training.reinforcement.advantages import Outcome, Target
from embodia.training.reinforcement.config import ReinforcementSettings

if TYPE_CHECKING:
    from embodia.training.reinforcement.objective import Reinforcement


class PPOSettings(ReinforcementSettings):
    """These keys configure proximal policy optimisation (Schulman et al. 2017), which learns a critic."""

    type: str = "ppo"
    discount: float = Field(0.99, gt=0, le=1)
    """The discount of rewards from one decision to the next, however many actions a decision has."""

    gae_lambda: float = Field(0.95, ge=0, le=1)
    """The lambda of generalised advantage estimation, from one decision to the next. A lower value relies
    more on the critic."""

    critic_lr_factor: PositiveFloat = 20
    """The critic learns at this multiple of `optimizer.lr`."""

    ALWAYS_STORED = (*ReinforcementSettings.ALWAYS_STORED, "discount", "gae_lambda", "critic_lr_factor")
    has_critic = True

    def build(self, policy: Policy) -> Reinforcement:
        from embodia.training.reinforcement.critic import Critic
        from embodia.training.reinforcement.objective import Reinforcement

        exploring = _exploring(policy)
        return Reinforcement(self, exploring, Critic(exploring.feature_size), self.critic_lr_factor)

    def targets(self, outcomes: Sequence[Outcome], values: Sequence[np.ndarray] | None) -> list[list[Target]]:
        assert values is not None
        return advantages.critic_targets(outcomes, values, self.reward, self.discount, self.gae_lambda)


class GRPOSettings(ReinforcementSettings):
    """These keys configure GRPO (Shao et al. 2024), which compares episodes that played the same scene."""

    type: str = "grpo"
    group_size: int = Field(8, ge=2)

    def build(self, policy: Policy) -> Reinforcement:
        from embodia.training.reinforcement.objective import Reinforcement

        return Reinforcement(self, _exploring(policy))

    def informative(self, outcomes: Sequence[Outcome]) -> list[bool]:
        compared = zip(outcomes, advantages.group_advantages(outcomes, self.reward), strict=True)
        groups_that_differ = {outcome.group for outcome, advantage in compared if advantage}
        return [outcome.group in groups_that_differ for outcome in outcomes]

    def targets(self, outcomes: Sequence[Outcome], values: Sequence[np.ndarray] | None) -> list[list[Target]]:
        return advantages.group_targets(outcomes, self.reward)


def _exploring(policy: Policy) -> Explores:
    if not isinstance(policy, Explores):
        raise InputError(
            f"{type(policy).__name__} lacks some members of the protocol `Explores`, which reinforcement "
            "learning needs. Choose another policy."
        )
    return policy
