"""This module augments pictures with a random crop, colour jitter and camera dropout.

One random draw serves all the cameras and frames of a window, as in NVIDIA's DROID recipe.
"""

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

# Each adjustment has an amount that changes nothing, and a spread around it in NVIDIA's DROID recipe.
_JITTER = {"brightness": (1, 0.3), "contrast": (1, 0.4), "saturation": (1, 0.5), "hue": (0, 0.08)}


@dataclass(frozen=True)
class Augmentation:
    """An augmentation holds one window's random choices. It is drawn on the host, and applied later."""

    crop: float  # the share of each side that is kept
    top: float  # where the crop lies, from 0 to 1 of the room that it has
    left: float  # the same, from side to side
    jitter: tuple[tuple[str, float], ...]  # colour adjustments and their amounts, in the order of applying
    dropped: tuple[int, ...]  # the indices of the cameras that turn black; never all of them
    compiled: bool  # whether the colour adjustments run through `torch.compile`

    @classmethod
    def draw(cls, settings: AugmentSettings, cameras: int, rng: np.random.Generator, compiled: bool) -> Self:
        """Draw an augmentation for a window that has so many `cameras`."""
        jitter = []
        if settings.colour:
            for name in rng.permutation(list(_JITTER)).tolist():
                neutral, spread = _JITTER[name]
                jitter.append((name, neutral + settings.colour * spread * rng.uniform(-1, 1)))
        top = rng.random()
        left = rng.random()
        dropped = np.flatnonzero(rng.random(cameras) < settings.camera_dropout)
        if cameras > 0 and len(dropped) == cameras:
            dropped = np.delete(dropped, rng.integers(cameras))
        return cls(settings.crop, top, left, tuple(jitter), tuple(dropped.tolist()), compiled)

    def __call__(self, views: Iterable[Tensor]) -> list[Tensor]:
        """Augment each camera's [frames, 3, height, width], whose values run from 0 to 1."""
        return [
            torch.zeros_like(view) if camera in self.dropped else self._crop_and_jitter(view)
            for camera, view in enumerate(views)
        ]

    def _crop_and_jitter(self, view: Tensor) -> Tensor:
        if self.crop < 1:
            size = view.shape[-2:]
            height, width = (max(int(self.crop * side), 1) for side in size)
            top = int(self.top * (size[0] - height + 1))
            left = int(self.left * (size[1] - width + 1))
            view = F.interpolate(view[..., top : top + height, left : left + width], size, mode="bilinear")
        view = view.contiguous()
        for name, amount in self.jitter:
            view = _adjuster(self.compiled)(view, name, view.new_full((), amount))
        return view


@cache
def _adjuster(compiled: bool) -> Callable[[Tensor, str, Tensor], Tensor]:
    """Return `_adjust`, compiled or as it is."""
    return torch.compile(_adjust, **torch_compat.compile_options()) if compiled else _adjust


def _adjust(view: Tensor, name: str, amount: Tensor) -> Tensor:
    """Adjust the colours as torchvision does.

    Here the amount is a tensor, so each adjustment compiles only once, to a single pass over the pixels.
    """
    if name == "hue":
        return _adjust_hue(view, amount)
    if name == "brightness":
        return (view * amount).clamp(0, 1)
    red, green, blue = view.split(1, dim=1)
    grey = 0.2989 * red + 0.587 * green + 0.114 * blue  # the luma of ITU-R BT.601
    neutral = grey.mean(dim=(2, 3), keepdim=True) if name == "contrast" else grey
    return (neutral + amount * (view - neutral)).clamp(0, 1)


def _adjust_hue(view: Tensor, turns: Tensor) -> Tensor:
    """Convert RGB to HSV, add `turns` of the colour circle to the hue, and convert back."""
    red, green, blue = view.split(1, dim=1)
    value = red.maximum(green).maximum(blue)
    chroma = value - red.minimum(green).minimum(blue)
    # The hue is counted in sixths of the circle, from the brightest channel.
    unless_red = torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    hue = torch.where(value == red, green - blue, unless_red) / chroma.clamp(min=1e-12) + 6 * turns
    # Red, green and blue are the same function of the hue, offset by 5, 3 and 1 sixths.
    sector = hue + (5 - 2 * torch.arange(3, device=view.device)).view(3, 1, 1)
    sector = sector - 6 * (sector / 6).floor()
    return value - chroma * sector.minimum(4 - sector).clamp(0, 1)
