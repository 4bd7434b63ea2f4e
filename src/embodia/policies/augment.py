"""Crop, colour jitter and camera dropout: one draw for all of a window's views and frames."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from embodia.platform import torch_compat
from embodia.policies.augment_settings import AugmentSettings

# The neutral amount, and how far NVIDIA's DROID recipe strays from it.
_JITTER = {"brightness": (1, 0.3), "contrast": (1, 0.4), "saturation": (1, 0.5), "hue": (0, 0.08)}


@dataclass(frozen=True)
class Augmentation:
    crop: float
    top: float  # where the crop lies, from 0 to 1 of the room that it has
    left: float
    jitter: tuple[tuple[str, float], ...]  # in the order in which it is applied
    dropped: tuple[int, ...]  # cameras; never all of them
    compiled: bool

    @classmethod
    def draw(cls, settings: AugmentSettings, cameras: int, rng: np.random.Generator, compiled: bool) -> Self:
        jitter = tuple(
            (name, _JITTER[name][0] + settings.colour * _JITTER[name][1] * rng.uniform(-1, 1))
            for name in (rng.permutation(list(_JITTER)).tolist() if settings.colour else ())
        )
        top, left = rng.random(), rng.random()
        dropped = np.flatnonzero(rng.random(cameras) < settings.camera_dropout)
        if 0 < cameras == len(dropped):
            dropped = np.delete(dropped, rng.integers(cameras))
        return cls(settings.crop, top, left, jitter, tuple(dropped.tolist()), compiled)

    def __call__(self, views: Iterable[Tensor]) -> list[Tensor]:
        """For each camera's [frames, 3, height, width], from 0 to 1."""
        return [
            torch.zeros_like(view) if camera in self.dropped else self._changed(view)
            for camera, view in enumerate(views)
        ]

    def _changed(self, view: Tensor) -> Tensor:
        if self.crop < 1:
            size = view.shape[-2:]
            height, width = (max(int(self.crop * side), 1) for side in size)
            top, left = int(self.top * (size[0] - height + 1)), int(self.left * (size[1] - width + 1))
            view = F.interpolate(view[..., top : top + height, left : left + width], size, mode="bilinear")
        view = view.contiguous()
        for name, amount in self.jitter:
            view = _adjuster(self.compiled)(view, name, view.new_full((), amount))
        return view


@cache
def _adjuster(compiled: bool) -> Callable[[Tensor, str, Tensor], Tensor]:
    return torch.compile(_adjust, **torch_compat.compile_options()) if compiled else _adjust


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
