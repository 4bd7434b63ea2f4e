"""This module defines what reinforcement learning asks of a policy.

A flow policy has no likelihood of its own. While it explores, it gets one from Gaussian noise that is added
to its sampler's result, in normalised action units:

    action ~ Normal(mean, noise ** 2)

The mean is exactly what `Policy.act` computes, so the policy that improves is the one that is evaluated.
Noise at an earlier denoising step would have a size that depends on the time grid, and most of it would be
denoised away again.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from embodia.embodiment import Situation
from embodia.errors import InputError, suggestion
from embodia.platform.config.dotted import flatten
from embodia.policies import inference
from embodia.policies.protocols import Policy, PolicySettings

if TYPE_CHECKING:
    from torch import Tensor

_EXPLORATION_STREAM = 1  # a sampler draws from (seed, step) alone


@dataclass(frozen=True)
class Decision:
    """A decision is one answer of an exploring policy, with all that is needed to learn from it."""

    inputs: Any  # picklable values on the host, from which the policy computes the mean again
    mean: np.ndarray  # normalised, [steps, width]: the rows that `act` gives, without padding columns
    action: np.ndarray  # the mean with its noise


class Means(NamedTuple):
    """These are the means of a batch of decisions under the present weights."""

    actions: Tensor  # normalised, in fp32, [decisions, steps, width]
    features: Tensor  # hidden values for a critic, without gradients, [decisions, feature_size]


@runtime_checkable
class Explores(Policy, Protocol):
    """A policy may add these members, and its settings `for_reinforcement`, so that `reinforce` takes it."""

    @property
    def feature_size(self) -> int:
        """The width of `Means.features`. It is read before any weights are loaded."""

    def explore(
        self, robot: int, situations: Sequence[Situation], noise: float
    ) -> tuple[np.ndarray, list[Decision]]:
        """Return what `act` would, but with noise, and each situation's decision. `decide` adds the noise."""

    def load_trained(self, tensors: Mapping[str, Tensor]) -> None:
        """Act from here on with these whole tensors, which have the names of `parameter_groups`."""

    def encode_inputs(self, inputs: Sequence[Any]) -> list[Any]:
        """Move decisions' inputs to the device, and through the frozen parts. Every rank calls this."""

    def means(self, encoded: Sequence[Any]) -> Means:
        """Compute the means of decisions again, with gradients. Every rank calls this."""

    def flops_of_means(self, inputs: Sequence[Any]) -> float:
        """Count the operations of `means` and of its backward pass."""


def decide(situation: Situation, inputs: Any, mean: np.ndarray, noise: float) -> Decision:
    """Draw an action around `mean`, with noise that follows from the situation's seed and step."""
    rng = np.random.default_rng([situation.seed, situation.step, _EXPLORATION_STREAM])
    return Decision(inputs, mean, mean + noise * rng.standard_normal(mean.shape, np.float32))


def check_improvable(start: PolicySettings, overrides: Mapping[str, Any] | None = None) -> PolicySettings:
    """Return the settings with which to improve a policy, or refuse its kind or a `policy.KEY` override."""
    start = start.for_reinforcement()
    changeable = (*start.INFERENCE_KEYS, *start.SPEED_KEYS, *start.REINFORCEMENT_KEYS)
    allowed = [inference.PREFIX + key for key in changeable]
    overrides = flatten(overrides or {})
    present = inference.values_of(start, (key.removeprefix(inference.PREFIX) for key in overrides))
    for key, value in overrides.items():
        restates_it = key in present and present[key] == value
        if key not in allowed and not restates_it:
            raise InputError(
                f"Reinforcement learning cannot change {key}, which comes from the policy that it starts "
                f"with. {suggestion(key, allowed)}"
            )
    return inference.validated(start, overrides)
