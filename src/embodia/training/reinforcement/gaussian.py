"""This module holds the probabilities of actions that are drawn from Normal(mean, noise ** 2)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class ChunkNoise:
    """This is the exploration noise of a batch of chunks. Its methods map [chunks, rows, width] to [chunks].

    Rows that were never executed had no effect on the reward, so they are left out.
    """

    deviation: float
    executed_rows: Tensor  # how many of each chunk's first rows

    def log_probability(self, actions: Tensor, means: Tensor) -> Tensor:
        """Return the log density of `actions`."""
        log_normaliser = math.log(self.deviation * math.sqrt(2 * math.pi))
        return self._sum(-self._half_square(actions - means) - log_normaliser)

    def log_ratio(self, actions: Tensor, means: Tensor, other_means: Tensor) -> Tensor:
        """Return how much likelier `actions` are under `means` than under `other_means`, as a logarithm."""
        return self.log_probability(actions, means) - self.log_probability(actions, other_means)

    def kl(self, means: Tensor, other_means: Tensor) -> Tensor:
        """Return the exact KL divergence between two distributions, which is the same in both directions."""
        return self._sum(self._half_square(means - other_means))

    def _half_square(self, difference: Tensor) -> Tensor:
        return (difference / self.deviation).square() / 2

    def _sum(self, values: Tensor) -> Tensor:
        executed = torch.arange(values.shape[1], device=values.device) < self.executed_rows[:, None]
        return torch.where(executed, values.sum(2), 0).sum(1)
