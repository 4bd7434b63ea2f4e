"""This module holds the UniPC solver (Zhao et al. 2023) of order 2, at NVIDIA's noise levels.

It gives the same values as diffusers' `UniPCMultistepScheduler`, which computes its coefficients on the
device and waits for them at every step. Here they are plain numbers, computed once on the host.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

TIMESTEPS = 1000  # the timestep at sigma 1
_SAMPLING_SHIFT = 5


class Step(NamedTuple):
    """A step holds the coefficients that lead from one noise level to the next."""

    sigma: float
    timestep: int  # what the model is told
    sample_weight: float  # this and the next make up the first-order update
    clean_weight: float
    step_ratio: float | None  # the last step's length over this one's, negated; None at first order
    correction_weights: tuple[float, float]  # of the last change of the clean sample, and of the next


def shifted[T: (float, np.ndarray)](t: T, shift: float) -> T:
    """Move times from 0 to 1 towards more noise, as larger pictures need (Esser et al. 2024)."""
    return shift * t / (1 + (shift - 1) * t)


@cache
def schedule(steps: int) -> tuple[Step, ...]:
    """Return the steps from pure noise to a clean sample. The arithmetic is in fp32, as diffusers' is."""
    first_time = float(np.float32(1 - 1 / TIMESTEPS))
    levels = shifted(np.linspace(first_time, 0, steps + 1), _SAMPLING_SHIFT)
    sigmas = torch.tensor(levels, dtype=torch.float32, device="cpu").unbind()
    log_snr = [torch.log(1 - sigma) - torch.log(sigma) for sigma in sigmas]
    found = []
    for index in range(steps):
        length = log_snr[index + 1] - log_snr[index]
        is_second_order = 0 < index < steps - 1
        ratio = (log_snr[index - 1] - log_snr[index]) / length if is_second_order else None
        step = Step(
            sigma=float(sigmas[index]),
            timestep=int(levels[index] * TIMESTEPS),
            sample_weight=float(sigmas[index + 1] / sigmas[index]),
            clean_weight=float((1 - sigmas[index + 1]) * torch.expm1(-length)),
            step_ratio=None if ratio is None else float(ratio),
            correction_weights=(0, 0.5) if ratio is None else _correction_weights(-length, ratio),
        )
        found.append(step)
    return tuple(found)


def _correction_weights(h: Tensor, ratio: Tensor) -> tuple[float, float]:
    """Solve the corrector's two order conditions, in the variant that the paper calls B2."""
    first = torch.expm1(h) / h - 1
    second = 2 * (first / h - 0.5)
    powers = h.new_tensor([[1, 1], [float(ratio), 1]])
    last, following = torch.linalg.solve(powers, torch.stack([first, second]) / torch.expm1(h)).tolist()
    return last, following


def solve(velocity: Callable[[Tensor, Step], Tensor], x: Tensor, steps: Sequence[Step]) -> Tensor:
    """Follow the velocity from the noise `x` to a clean sample, with one call of `velocity` in each step."""
    clean = x - steps[0].sigma * velocity(x, steps[0])
    last_clean = clean
    for step, following in zip(steps, [*steps[1:], None], strict=True):
        first_order = step.sample_weight * x - step.clean_weight * clean
        slope = 0.0 if step.step_ratio is None else (last_clean - clean) / step.step_ratio
        x = first_order - step.clean_weight * (0.5 * slope)
        if following:  # its velocity also corrects this step
            last_clean = clean
            clean = x - following.sigma * velocity(x, following)
            of_slope, of_change = step.correction_weights
            x = first_order - step.clean_weight * (of_slope * slope + of_change * (clean - last_clean))
    return x
