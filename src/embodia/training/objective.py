"""This module defines objectives, which decide what the trainer minimises.

An objective is a subclass of `ObjectiveSettings`, registered in the entry-point group `embodia.objectives`
and chosen by a recipe's `objective.type`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from embodia.platform import plugins
from embodia.policies import Policy, Unit
from embodia.schema import Schema

if TYPE_CHECKING:
    from torch import Tensor


class Objective(Protocol):
    """An objective computes the loss of a policy on samples."""

    @property
    def policy(self) -> Policy:
        """The policy that is trained."""

    def units(self) -> list[Unit]:
        """Return the modules to shard and train: the policy's, and any of the objective's own.

        Build one of its own, such as a critic, on the CPU. It is stored for resuming, and not for acting.
        """

    def loss(self, encoded: Sequence[Any]) -> dict[str, Tensor]:
        """Return the value to minimise, [samples], under "loss". Any other entry of that shape is logged.

        `encoded` is one micro-batch of what `Policy.encode` returned, or in reinforcement learning the
        objective's own `encode`. The trainer takes the global mean.
        """


class ObjectiveSettings(Schema):
    """These settings are the `objective` section of a recipe. Each objective subclasses them."""

    type: str
    """The name of the objective: `imitation`, `planning` for a planner, `ppo` or `grpo` for reinforcement
    learning, or that of a plug-in."""

    def build(self, policy: Policy) -> Objective:
        """Build the objective. Every rank calls this with the same torch seed, before weights are loaded."""
        raise NotImplementedError


class Imitation:
    """Imitation minimises the policy's own loss on recorded actions. It is the default objective."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy

    def units(self) -> list[Unit]:
        return self.policy.units()

    def loss(self, encoded: Sequence[Any]) -> dict[str, Tensor]:
        return self.policy.loss(encoded)


class ImitationSettings(ObjectiveSettings):
    """Imitation has no settings of its own."""

    type: str = "imitation"
    ALWAYS_STORED = ("type",)

    def build(self, policy: Policy) -> Objective:
        return Imitation(policy)


def parse_objective(values: Mapping[str, Any]) -> ObjectiveSettings:
    """Validate a recipe's `objective` section with the class that its `type` names."""
    return plugins.load("objectives", str(values.get("type", "imitation"))).model_validate(values)
