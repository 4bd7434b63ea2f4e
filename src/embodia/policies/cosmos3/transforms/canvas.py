"""Lays a robot's cameras out on the one canvas that the model sees."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from embodia.policies.cosmos3.model.vae import PIXELS_PER_LATENT

Size = tuple[int, int]  # height, width


@dataclass(frozen=True)
class Tier:
    longest_short_side: float
    noise_shift: float
    canvases: dict[str, Size]  # by the name of their aspect ratio


TIERS = (
    Tier(
        256,
        3,
        {"1,1": (256, 256), "4,3": (256, 320), "3,4": (320, 256), "16,9": (192, 320), "9,16": (320, 192)},
    ),
    Tier(
        640,
        5,
        {
            "1,1": (640, 640),
            "4,3": (544, 736),
            "3,4": (736, 544),
            "16,9": (480, 832),
            "9,16": (832, 480),
            "2,3": (768, 512),
        },
    ),
    Tier(
        math.inf,
        10,
        {"1,1": (960, 960), "4,3": (832, 1104), "3,4": (1104, 832), "16,9": (720, 1280), "9,16": (1280, 720)},
    ),
)


def tier_of(size: Size) -> Tier:
    return next(tier for tier in TIERS if min(size) <= tier.longest_short_side)


def nearest_canvas(size: Size) -> Size:
    return min(
        tier_of(size).canvases.values(), key=lambda canvas: abs(canvas[0] / canvas[1] - size[0] / size[1])
    )


def aspect_name(canvas: Size) -> str:
    named = {size: name for name, size in tier_of(canvas).canvases.items()}
    divisor = math.gcd(*canvas)
    return named.get(canvas, f"{canvas[1] // divisor},{canvas[0] // divisor}")


def composite_size(views: int, view: Size) -> Size:
    if views == 3:
        return view[0] + view[0] // 2, view[1]
    across = math.ceil(math.sqrt(max(views, 1)))
    return view[0] * math.ceil(max(views, 1) / across), view[1] * across


@dataclass(frozen=True)
class Canvas:
    views: int
    view_size: Size
    size: Size

    @property
    def content(self) -> Size:
        """The part that is picture, not padding. Pictures are never enlarged."""
        height, width = composite_size(self.views, self.view_size)
        scale = min(self.size[0] / height, self.size[1] / width, 1)
        return max(int(scale * height + 0.5), 1), max(int(scale * width + 0.5), 1)

    @property
    def latent_size(self) -> Size:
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
        """uint8 [frames, 3, *size]. The truncation and the rounding are NVIDIA's."""
        picture = (_compose(views) * 255).clamp(0, 255).floor()
        if picture.shape[-2:] != self.content:
            picture = (
                F.interpolate(picture, self.content, mode="bicubic", antialias=True).clamp(0, 255).round()
            )
        return self.pad(picture)

    def pad(self, picture: Tensor) -> Tensor:
        """[frames, 3, *content] to uint8 [frames, 3, *size]."""
        bottom, right = (side - used for side, used in zip(self.size, self.content, strict=True))
        mode = "reflect" if bottom < self.content[0] and right < self.content[1] else "replicate"
        return F.pad(picture.float(), (0, right, 0, bottom), mode=mode).to(torch.uint8)

    def complete(self, decoded: Tensor) -> Tensor:
        """To [frames, 3, *content]. Latents cover whole cells only, so the last row and column repeat."""
        decoded = decoded[..., : self.content[0], : self.content[1]]
        bottom, right = (side - has for side, has in zip(self.content, decoded.shape[-2:], strict=True))
        return F.pad(decoded, (0, right, 0, bottom), mode="replicate")

    def cut(self, picture: Tensor, view: int, size: Size) -> Tensor:
        """One view of uint8 [frames, 3, *content], as its camera gives it: uint8 [frames, *size, 3]."""
        whole, box = composite_size(self.views, self.view_size), _box(self.views, self.view_size, view)
        rows, columns = (
            slice(round(start * drawn / side), round(stop * drawn / side))
            for (start, stop), drawn, side in zip(box, self.content, whole, strict=True)
        )
        piece = F.interpolate(picture[..., rows, columns].float(), size, mode="bicubic", antialias=True)
        return piece.round().clamp(0, 255).to(torch.uint8).permute(0, 2, 3, 1)


def _box(views: int, size: Size, view: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """The rows and the columns that `_compose` gives to a view."""
    height, width = size
    if views == 3:
        below = (height, height + height // 2)
        return [((0, height), (0, width)), (below, (0, width // 2)), (below, (width // 2, width))][view]
    row, column = divmod(view, math.ceil(math.sqrt(views)))
    return (row * height, (row + 1) * height), (column * width, (column + 1) * width)


def _compose(views: Sequence[Tensor]) -> Tensor:
    """Three views are one above two halved ones. Any other number fills a grid, row by row."""
    height, width = views[0].shape[-2:]
    if len(views) == 3:
        sizes = [(height // 2, width // 2), (height // 2, width - width // 2)]
        halves = [
            F.interpolate(view, size, mode="bilinear") for view, size in zip(views[1:], sizes, strict=True)
        ]
        return torch.cat([views[0], torch.cat(halves, dim=-1)], dim=-2)
    across = math.ceil(math.sqrt(len(views)))
    cells = [*views, *(torch.zeros_like(views[0]) for _ in range(-len(views) % across))]
    return torch.cat([torch.cat(cells[i : i + across], dim=-1) for i in range(0, len(cells), across)], dim=-2)
