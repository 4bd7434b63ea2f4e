"""This module turns a robot's pictures into the squares that the backbone reads, as each trainer does."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2 import functional as vision

from embodia.policies.groot.convention import Convention
from embodia.policies.torch_toolkit import Augmentation

_KEPT_SHARE = {"nvidia": 0.95, "lerobot": 1.0}  # of each side, around the centre


def squares(
    pictures: Sequence[np.ndarray], convention: Convention, augmentation: Augmentation | None = None
) -> Tensor:
    """Map each view's RGB uint8 [height, width, 3] to uint8 [views, 3, side, side].

    This runs on the host, as in the originals. A device would round the pixels differently.
    """
    size = [convention.architecture.eagle.vision_config.image_size] * 2
    views = []
    for picture in pictures:
        view = torch.from_numpy(picture.copy()).permute(2, 0, 1)
        view = _cropped(view, _KEPT_SHARE[convention.layout], augmentation)
        if convention.layout == "nvidia":
            view = vision.resize(view / 255, size, InterpolationMode.BILINEAR, antialias=True)
        else:
            view = vision.resize(view, size, InterpolationMode.BICUBIC, antialias=True) / 255
        views.append(view[None])
    if augmentation:
        views = replace(augmentation, crop=1)(views)
    return (torch.cat(views) * 255).to(torch.uint8)  # NVIDIA rounds down, and whole levels stay as they are


def _cropped(view: Tensor, share: float, augmentation: Augmentation | None) -> Tensor:
    """Keep `share` of each side around the centre, unless the augmentation has a crop of its own."""
    if augmentation is None or augmentation.crop == 1:
        return vision.center_crop(view, [max(int(side * share), 1) for side in view.shape[1:]])
    height, width = (max(int(side * augmentation.crop), 1) for side in view.shape[1:])
    top = int(augmentation.top * (view.shape[1] - height + 1))
    left = int(augmentation.left * (view.shape[2] - width + 1))
    return vision.crop(view, top, left, height, width)
