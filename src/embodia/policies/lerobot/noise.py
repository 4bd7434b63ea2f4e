"""LeRobot's policies draw from global generators. These make their draws follow from our seeds."""

import random
from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_UNIFORM = (torch.rand, torch.rand_like)
_NORMAL = (torch.randn, torch.randn_like, torch.normal)


def seed_all(seeds: Sequence[int]) -> None:
    seed = sum(seeds) % 2**63
    torch.manual_seed(seed)
    random.seed(seed)


class OwnNoise(TorchFunctionMode):
    """Each episode of a batch gets the noise that it would get alone, on any device."""

    def __init__(self, seeds: Sequence[int]) -> None:
        super().__init__()
        self._generators = [torch.Generator().manual_seed(seed) for seed in seeds]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        drawn = func(*args, **kwargs)
        if func not in (*_UNIFORM, *_NORMAL) or drawn.shape[:1] != (len(self._generators),):
            return drawn
        draw = torch.rand if func in _UNIFORM else torch.randn
        rows = torch.stack([draw(drawn.shape[1:], generator=own) for own in self._generators]).to(drawn)
        if func is torch.normal:
            given = dict(zip(("mean", "std"), args, strict=False)) | kwargs
            return given.get("mean", 0) + given.get("std", 1) * rows
        return rows
