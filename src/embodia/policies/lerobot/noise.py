"""This module makes LeRobot's policies, which draw from global generators, follow our seeds."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

_SEED_LIMIT = 2**63
_UNIFORM = (torch.rand, torch.rand_like)
_NORMAL = (torch.randn, torch.randn_like, torch.normal)


def draw_seed(rng: np.random.Generator) -> int:
    """Draw the seed of one sample."""
    return int(rng.integers(_SEED_LIMIT))


def seed_global_generators(seeds: Sequence[int]) -> None:
    """Seed torch and Python's `random` from the seeds of a batch's samples."""
    seed = sum(seeds) % _SEED_LIMIT
    torch.manual_seed(seed)
    random.seed(seed)


class PerSampleNoise(TorchFunctionMode):
    """In this mode, each sample of a batch gets the noise that it would get alone, on any device.

    It replaces every random tensor whose first axis is as long as the batch, row by row.
    """

    def __init__(self, seeds: Sequence[int]) -> None:
        super().__init__()
        self._generators = [torch.Generator().manual_seed(seed) for seed in seeds]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func not in (*_UNIFORM, *_NORMAL) or result.shape[:1] != (len(self._generators),):
            return result
        draw = torch.rand if func in _UNIFORM else torch.randn
        rows = [draw(result.shape[1:], generator=generator) for generator in self._generators]
        noise = torch.stack(rows).to(result)
        if func is torch.normal:
            arguments = dict(zip(("mean", "std"), args, strict=False)) | kwargs
            return arguments.get("mean", 0) + arguments.get("std", 1) * noise
        return noise
