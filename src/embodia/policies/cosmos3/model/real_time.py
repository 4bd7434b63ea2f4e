"""This module holds guided real-time chunking (Black et al. 2025, arXiv 2506.07339).

At each sampling step, the velocity is corrected so that the predicted actions come nearer to what is left of
the previous chunk. The model needs no training for it.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

_STRONGEST_GUIDANCE = 5


def prefix_weights(delay: int, overlap: int, chunk: int) -> np.ndarray:
    """Return how firmly each of a chunk's actions is held to the previous chunk's, float32 [chunk].

    The first `delay` get 1, as the robot will have executed them. The weights then decay exponentially, and
    are 0 after the `overlap` actions that the previous chunk still has.
    """
    linear = ((overlap - np.arange(chunk)) / (overlap - min(delay, overlap) + 1)).clip(0, 1)
    return (linear * np.expm1(linear) / np.expm1(1)).astype(np.float32)


def guided_velocity(
    velocity: Callable[[Tensor], Tensor], x: Tensor, sigma: float, target: Tensor, weights: Tensor
) -> Tensor:
    """Return the velocity at `x`, corrected towards `target`. All tensors have the shape of `x`.

    The error of the predicted clean sample goes back through the model, which takes a backward pass.
    """
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        unguided = velocity(x)
        clean = x - sigma * unguided
        [correction] = torch.autograd.grad(clean, x, weights * (target - clean.detach()))
    strength = (sigma**2 + (1 - sigma) ** 2) / (sigma * (1 - sigma))
    return unguided.detach() - min(strength, _STRONGEST_GUIDANCE) * correction
