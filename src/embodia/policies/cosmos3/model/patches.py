"""This module cuts video latents into square patches, which become tokens, and joins them again."""

import torch
import torch.nn.functional as F
from torch import Tensor

from embodia.arithmetic import ceil_div


def patchify(video: Tensor, side: int) -> Tensor:
    """Cut [samples, channels, frames, height, width] into [samples, frames, patches, side² * channels].

    The bottom and the right are padded with zeros, up to whole patches.
    """
    video = F.pad(video, (0, -video.shape[4] % side, 0, -video.shape[3] % side))
    samples, channels, frames, height, width = video.shape
    grid = video.reshape(samples, channels, frames, height // side, side, width // side, side)
    grid = grid.permute(0, 2, 3, 5, 4, 6, 1)  # [samples, frames, down, across, side, side, channels]
    return grid.reshape(samples, frames, -1, side * side * channels)


def unpatchify(patches: Tensor, shape: torch.Size, side: int) -> Tensor:
    """Join [samples, frames * patches, side² * channels] into a video of `shape`, without the padding."""
    samples, channels, frames, height, width = shape
    grid = patches.reshape(
        samples, frames, ceil_div(height, side), ceil_div(width, side), side, side, channels
    )
    grid = grid.permute(0, 6, 1, 2, 4, 3, 5)  # [samples, channels, frames, down, side, across, side]
    return grid.flatten(5, 6).flatten(3, 4)[..., :height, :width]
