"""This module holds the clipped policy-gradient loss, which PPO and GRPO share.

Three policies appear in it, as in decoupled PPO (Hilton et al. 2022). The *behaviour* policy played the
episodes. It may be a round behind, and rounds its numbers as a rollout worker does. The *old* policy is the
learner's at the start of the update, and clipping holds the *present* one near it. So the ratio starts at 1
whatever the lag and the precision, and an importance weight makes up for the behaviour policy.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from embodia.platform import devices
from embodia.policies import Unit
from embodia.policies.exploring import Decision, Explores
from embodia.training.distributed.parallelize import Sharding
from embodia.training.reinforcement.advantages import NO_TARGET, Target
from embodia.training.reinforcement.anchor import StartingWeights
from embodia.training.reinforcement.config import ReinforcementSettings
from embodia.training.reinforcement.critic import Critic
from embodia.training.reinforcement.gaussian import ChunkNoise

_LARGEST_IMPORTANCE_WEIGHT = 2
_LARGEST_LOG_RATIO = 20  # so that the ratio cannot overflow


@dataclass(frozen=True)
class Assessed:
    """An assessed decision has the means that the learner gave it before the update."""

    decision: Decision
    old_mean: np.ndarray
    starting_mean: np.ndarray | None  # if the anchor is the starting policy


@dataclass(frozen=True)
class Transition:
    """A transition is the trainer's sample: a decision, and what came of it."""

    assessed: Assessed
    target: Target | None  # None only fills up a batch
    demonstration: Any = None  # what `Policy.prepare` gave, if the anchor is the demonstrations


class _Encoded(NamedTuple):
    """An encoded transition has been through the policy's frozen parts."""

    assessed: Assessed
    target: Target
    inputs: Any
    demonstration: Any


class Reinforcement:
    """This objective makes the actions likelier that had an advantage. With a critic it is PPO, else GRPO."""

    def __init__(
        self,
        settings: ReinforcementSettings,
        policy: Explores,
        critic: Critic | None = None,
        lr_factor: float = 1,
    ) -> None:
        self.settings = settings
        self.policy = policy
        self.critic = critic
        self.lr_factor = lr_factor  # of the critic
        self._starting_weights: StartingWeights | None = None

    def units(self) -> list[Unit]:
        """Return the policy's units, and the critic's."""
        return self.policy.units() + ([self.critic.unit()] if self.critic else [])

    def start(self, sharding: Sharding) -> None:
        """Note the starting weights. Call this once they are loaded, and before a run's own are restored."""
        if self.settings.anchor == "policy":
            self._starting_weights = StartingWeights(self.policy, sharding)

    @torch.no_grad()
    def assess(self, decisions: Sequence[Decision]) -> tuple[list[Assessed], np.ndarray | None]:
        """Return the decisions with their old means, and any critic's values. Every rank calls this."""
        encoded = self.policy.encode_inputs([decision.inputs for decision in decisions])
        old = self.policy.means(encoded)
        values = self.critic(old.features).cpu().numpy() if self.critic else None
        starting_means = [None] * len(decisions)
        if self._starting_weights:
            with self._starting_weights.in_use():
                starting_means = list(self.policy.means(encoded).actions.cpu().numpy())
        return list(map(Assessed, decisions, old.actions.cpu().numpy(), starting_means)), values

    def encode(self, transitions: Sequence[Transition]) -> list[_Encoded]:
        """Pass transitions through the policy's frozen parts. Every rank calls this."""
        inputs = self.policy.encode_inputs([each.assessed.decision.inputs for each in transitions])
        demonstrations = [each.demonstration for each in transitions]
        if self.settings.anchor == "demonstrations":
            demonstrations = self.policy.encode(demonstrations)
        return [
            _Encoded(each.assessed, each.target or NO_TARGET, inputs[index], demonstrations[index])
            for index, each in enumerate(transitions)
        ]

    def flops(self, transitions: Sequence[Transition]) -> float:
        """Count the operations that training on `transitions` needs, but for the critic's few."""
        total = self.policy.flops_of_means([each.assessed.decision.inputs for each in transitions])
        if self.settings.anchor == "demonstrations":
            total += self.policy.flops([each.demonstration for each in transitions])
        return total

    def loss(self, encoded: Sequence[_Encoded]) -> dict[str, Tensor]:
        """Return each transition's loss, and the metrics of the update."""
        present = self.policy.means([each.inputs for each in encoded])
        means = present.actions

        def stacked(values: Sequence[Any]) -> Tensor:
            return devices.upload(torch.from_numpy(np.array(values, np.float32)), means.device)

        actions = stacked([each.assessed.decision.action for each in encoded])
        behaviour_means = stacked([each.assessed.decision.mean for each in encoded])
        old_means = stacked([each.assessed.old_mean for each in encoded])
        advantages, value_targets, steps = stacked([each.target for each in encoded]).T
        counts = steps > 0
        noise = ChunkNoise(self.settings.noise, steps)

        ratios = noise.log_ratio(actions, means, old_means).clamp(max=_LARGEST_LOG_RATIO).exp()
        log_weights = noise.log_ratio(actions, old_means, behaviour_means)
        weights = log_weights.clamp(max=math.log(_LARGEST_IMPORTANCE_WEIGHT)).exp()
        clipped = ratios.clamp(1 - self.settings.clip, 1 + self.settings.clip)
        loss = -counts.float() * weights * torch.minimum(ratios * advantages, clipped * advantages)
        metrics = {
            "kl": noise.kl(means, old_means),
            "clip_fraction": (clipped != ratios).float(),
            "rollout_kl": noise.kl(old_means, behaviour_means),
        }
        if self.critic:
            values = self.critic(present.features)
            # Huber's loss keeps large rewards from crowding the policy out of the gradient's clipped norm.
            loss = loss + counts * F.huber_loss(values, value_targets, reduction="none")
            metrics["value_error"] = counts * (values - value_targets).abs()
        if self.settings.anchor == "policy":
            starting_means = stacked([each.assessed.starting_mean for each in encoded])
            metrics["anchor_loss"] = noise.kl(means, starting_means)
        elif self.settings.anchor == "demonstrations":
            metrics["anchor_loss"] = self.policy.loss([each.demonstration for each in encoded])["loss"]
        return {"loss": loss + self.settings.anchor_weight * metrics.get("anchor_loss", 0), **metrics}
