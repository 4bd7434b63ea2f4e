"""The crop and colour jitter of NVIDIA's DROID recipe: one draw for all of a window's views and frames."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_CROP = 0.95
_JITTER = {"brightness": (0.7, 1.3), "contrast": (0.6, 1.4), "saturation": (0.5, 1.5), "hue": (-0.08, 0.08)}


@dataclass(frozen=True)
class Augmentation:
    top: float  # where the crop lies, from 0 to 1 of the room that it has
    left: float
    jitter: tuple[tuple[str, float], ...]  # in the order in which it is applied
    compiled: bool

    @classmethod
    def draw(cls, rng: np.random.Generator, compiled: bool) -> Self:
        jitter = tuple(
            (name, rng.uniform(*_JITTER[name])) for name in rng.permutation(list(_JITTER)).tolist()
        )
        return cls(rng.random(), rng.random(), jitter, compiled)

    def __call__(self, view: Tensor) -> Tensor:
        """For [frames, 3, height, width], from 0 to 1."""
        size = view.shape[-2:]
        height, width = (max(int(_CROP * side), 1) for side in size)
        top, left = int(self.top * (size[0] - height + 1)), int(self.left * (size[1] - width + 1))
        view = F.interpolate(view[..., top : top + height, left : left + width], size, mode="bilinear")
        view = view.contiguous()
        for name, amount in self.jitter:
            view = _adjuster(self.compiled)(view, name, view.new_full((), amount))
        return view


@cache
def _adjuster(compiled: bool) -> Callable[[Tensor, str, Tensor], Tensor]:
    return torch.compile(_adjust) if compiled else _adjust


def _adjust(view: Tensor, name: str, amount: Tensor) -> Tensor:
    """torchvision's adjustments with the amount as a tensor, so that each compiles once, to one pass."""
    if name == "hue":
        return _turn_hue(view, amount)
    if name == "brightness":
        return (view * amount).clamp(0, 1)
    red, green, blue = view.split(1, dim=1)
    grey = 0.2989 * red + 0.587 * green + 0.114 * blue
    neutral = grey.mean(dim=(2, 3), keepdim=True) if name == "contrast" else grey
    return (neutral + amount * (view - neutral)).clamp(0, 1)


def _turn_hue(view: Tensor, turns: Tensor) -> Tensor:
    red, green, blue = view.split(1, dim=1)
    high = red.maximum(green).maximum(blue)
    chroma = high - red.minimum(green).minimum(blue)
    not_red = torch.where(high == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    sixths = torch.where(high == red, green - blue, not_red) / chroma.clamp(min=1e-12) + 6 * turns
    sector = sixths + (5 - 2 * torch.arange(3, device=view.device)).view(3, 1, 1)
    sector = sector - 6 * (sector / 6).floor()
    return high - chroma * sector.minimum(4 - sector).clamp(0, 1)
