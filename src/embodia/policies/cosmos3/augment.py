"""The crop and colour jitter of NVIDIA's DROID recipe: one draw for all of a window's views and frames."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch.nn.functional as F
from torch import Tensor

_CROP = 0.95
_JITTER = {"brightness": (0.7, 1.3), "contrast": (0.6, 1.4), "saturation": (0.5, 1.5), "hue": (-0.08, 0.08)}


@dataclass(frozen=True)
class Augmentation:
    top: float  # where the crop lies, from 0 to 1 of the room that it has
    left: float
    jitter: tuple[tuple[str, float], ...]  # in the order in which it is applied

    @classmethod
    def draw(cls, rng: np.random.Generator) -> Self:
        names = rng.permutation(list(_JITTER)).tolist()
        return cls(rng.random(), rng.random(), tuple((name, rng.uniform(*_JITTER[name])) for name in names))

    def __call__(self, view: Tensor) -> Tensor:
        """For [frames, 3, height, width], from 0 to 1."""
        from torchvision.transforms.v2 import functional

        size = view.shape[-2:]
        height, width = (max(int(_CROP * side), 1) for side in size)
        top, left = int(self.top * (size[0] - height + 1)), int(self.left * (size[1] - width + 1))
        view = F.interpolate(view[..., top : top + height, left : left + width], size, mode="bilinear")
        for name, amount in self.jitter:
            view = getattr(functional, f"adjust_{name}")(view, amount)
        return view
