"""This module lays a robot's cameras out on the one canvas that the model sees.

Each camera's picture is resized to a view. The views are tiled into a composite, which is shrunk to fit the
canvas. That content lies at the canvas's top left, and the rest is padding.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from embodia.arithmetic import ceil_div
from embodia.policies.cosmos3.model.vae import PIXELS_PER_LATENT

Size = tuple[int, int]  # height, width


@dataclass(frozen=True)
class Tier:
    """A tier is one of the resolutions that NVIDIA trained at, with a canvas for each aspect ratio."""

    longest_short_side: float  # of the pictures that belong to the tier
    noise_shift: float  # how far training moves its noise levels towards pure noise
    canvases: dict[str, Size]  # by the name of their aspect ratio


# NVIDIA calls these tiers 256, 480 and 720.
TIERS = (
    Tier(
        longest_short_side=256,
        noise_shift=3,
        canvases={
            "1,1": (256, 256),
            "4,3": (256, 320),
            "3,4": (320, 256),
            "16,9": (192, 320),
            "9,16": (320, 192),
        },
    ),
    Tier(
        longest_short_side=640,
        noise_shift=5,
        canvases={
            "1,1": (640, 640),
            "4,3": (544, 736),
            "3,4": (736, 544),
            "16,9": (480, 832),
            "9,16": (832, 480),
            "2,3": (768, 512),
        },
    ),
    Tier(
        longest_short_side=math.inf,
        noise_shift=10,
        canvases={
            "1,1": (960, 960),
            "4,3": (832, 1104),
            "3,4": (1104, 832),
            "16,9": (720, 1280),
            "9,16": (1280, 720),
        },
    ),
)


def tier_of(size: Size) -> Tier:
    """Return the tier that a picture of this size belongs to."""
    return next(tier for tier in TIERS if min(size) <= tier.longest_short_side)


def nearest_canvas(size: Size) -> Size:
    """Return the canvas of the picture's tier that has the nearest aspect ratio."""
    ratio = size[0] / size[1]
    return min(tier_of(size).canvases.values(), key=lambda canvas: abs(canvas[0] / canvas[1] - ratio))


def aspect_name(canvas: Size) -> str:
    """Return the prompt's name for a canvas's aspect ratio: NVIDIA's, or else the reduced "width,height"."""
    names = {size: name for name, size in tier_of(canvas).canvases.items()}
    height, width = canvas
    divisor = math.gcd(height, width)
    return names.get(canvas, f"{width // divisor},{height // divisor}")


def composite_size(views: int, view_size: Size) -> Size:
    """Return the size of so many views, tiled. A robot without a camera has one blank view."""
    height, width = view_size
    if views == 3:
        return height + height // 2, width
    cells = max(views, 1)
    columns = _grid_columns(cells)
    return height * ceil_div(cells, columns), width * columns


# The latent cache hashes this class's `repr`, so another name or other fields would strand what it holds.
@dataclass(frozen=True)
class Canvas:
    """A canvas of `size` shows so many `views`, each of `view_size` before it is shrunk to fit."""

    views: int
    view_size: Size
    size: Size

    @property
    def content(self) -> Size:
        """The size of the part that is picture and not padding. Pictures are never enlarged."""
        height, width = composite_size(self.views, self.view_size)
        scale = min(self.size[0] / height, self.size[1] / width, 1)
        return max(int(scale * height + 0.5), 1), max(int(scale * width + 0.5), 1)

    @property
    def latent_size(self) -> Size:
        """The height and the width of the latents that lie wholly inside the content."""
        height, width = (max(side // PIXELS_PER_LATENT, 1) for side in self.content)
        return height, width

    def resized(self, pictures: Tensor) -> Tensor:
        """Turn uint8 [frames, height, width, 3] into [frames, 3, *view_size], in whole levels up to 255."""
        view = pictures.permute(0, 3, 1, 2).float()
        if view.shape[-2:] != self.view_size:
            view = F.interpolate(view, self.view_size, mode="bilinear", antialias=True).round().clamp(0, 255)
        return view

    def view(self, pictures: Tensor) -> Tensor:
        """Turn uint8 [frames, height, width, 3] into [frames, 3, *view_size], from 0 to 1."""
        return self.resized(pictures) / 255

    def draw(self, views: Sequence[Tensor]) -> Tensor:
        """Tile, shrink and pad the results of `view`, into uint8 [frames, 3, *size].

        The truncation and the rounding are NVIDIA's.
        """
        picture = (_compose(views) * 255).clamp(0, 255).floor()
        if picture.shape[-2:] != self.content:
            picture = F.interpolate(picture, self.content, mode="bicubic", antialias=True)
            picture = picture.clamp(0, 255)
            picture = picture.round()
        return self.pad(picture)

    def pad(self, picture: Tensor) -> Tensor:
        """Pad [frames, 3, *content] to uint8 [frames, 3, *size], by reflection if there is enough content."""
        height, width = self.content
        bottom = self.size[0] - height
        right = self.size[1] - width
        mode = "reflect" if bottom < height and right < width else "replicate"
        return F.pad(picture.float(), (0, right, 0, bottom), mode=mode).to(torch.uint8)

    def complete(self, decoded: Tensor) -> Tensor:
        """Bring decoded frames to [frames, 3, *content].

        Latents cover only whole cells of the content, so the last row and the last column are repeated.
        """
        height, width = self.content
        decoded = decoded[..., :height, :width]
        bottom = height - decoded.shape[-2]
        right = width - decoded.shape[-1]
        return F.pad(decoded, (0, right, 0, bottom), mode="replicate")

    def cut(self, picture: Tensor, view: int, size: Size) -> Tensor:
        """Cut one view out of uint8 [frames, 3, *content], and return it as uint8 [frames, *size, 3]."""
        composite = composite_size(self.views, self.view_size)
        box = _box(self.views, self.view_size, view)
        rows, columns = (
            slice(round(start * shrunk / whole), round(stop * shrunk / whole))
            for (start, stop), shrunk, whole in zip(box, self.content, composite, strict=True)
        )
        piece = F.interpolate(picture[..., rows, columns].float(), size, mode="bicubic", antialias=True)
        return piece.round().clamp(0, 255).to(torch.uint8).permute(0, 2, 3, 1)


def _grid_columns(views: int) -> int:
    return math.ceil(math.sqrt(views))


def _box(views: int, size: Size, view: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """Return the start and the stop of the rows, and of the columns, that `_compose` gives to a view."""
    height, width = size
    if views == 3:
        lower_rows = (height, height + height // 2)
        top = ((0, height), (0, width))
        lower_left = (lower_rows, (0, width // 2))
        lower_right = (lower_rows, (width // 2, width))
        return (top, lower_left, lower_right)[view]
    row, column = divmod(view, _grid_columns(views))
    return (row * height, (row + 1) * height), (column * width, (column + 1) * width)


def _compose(views: Sequence[Tensor]) -> Tensor:
    """Tile views. Of three, the first lies above the other two, halved. Any other number fills a grid."""
    height, width = views[0].shape[-2:]
    if len(views) == 3:
        left = F.interpolate(views[1], (height // 2, width // 2), mode="bilinear")
        right = F.interpolate(views[2], (height // 2, width - width // 2), mode="bilinear")
        return torch.cat([views[0], torch.cat([left, right], dim=-1)], dim=-2)
    columns = _grid_columns(len(views))
    blanks = [torch.zeros_like(views[0]) for _ in range(-len(views) % columns)]
    cells = [*views, *blanks]
    rows = [torch.cat(cells[start : start + columns], dim=-1) for start in range(0, len(cells), columns)]
    return torch.cat(rows, dim=-2)
