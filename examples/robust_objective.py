"""This example is an objective: imitation that gives less weight to samples which the policy cannot fit.

Teleoperated data has slips and corrections, whose large losses would otherwise dominate the gradient.
"""

from collections.abc import Sequence
from typing import Any

import torch
from pydantic import PositiveFloat
from torch import Tensor

from embodia.policies import Policy, Unit
from embodia.training import ObjectiveSettings


class RobustSettings(ObjectiveSettings):
    """These are the keys of a recipe's `objective` section."""

    type: str = "robust"
    scale: PositiveFloat = 1  # a sample with this loss gets half the weight

    def build(self, policy: Policy) -> "RobustImitation":
        return RobustImitation(policy, self.scale)


class RobustImitation:
    """This class implements the `Objective` protocol, with the Cauchy loss. It works with any policy."""

    def __init__(self, policy: Policy, scale: float) -> None:
        self.policy = policy
        self.scale = scale

    def units(self) -> list[Unit]:
        return self.policy.units()

    def loss(self, encoded: Sequence[Any]) -> dict[str, Tensor]:
        imitation = self.policy.loss(encoded)["loss"]
        # The trainer minimises "loss", and draws a curve of every entry.
        return {"loss": self.scale * torch.log1p(imitation / self.scale), "imitation_loss": imitation}
