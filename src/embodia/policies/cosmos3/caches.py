"""This module decides whether a run caches its latents and its resized pictures on disk."""

import shutil
from collections.abc import Sequence
from functools import partial
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from embodia.datasets import picture_cache
from embodia.datasets.dataset import Dataset
from embodia.datasets.picture_cache import Footprint, PictureCache
from embodia.datasets.windows import Window, Windows
from embodia.platform.storage.files import home
from embodia.policies.cosmos3.config import Cosmos3Config
from embodia.policies.cosmos3.latents import LatentCache
from embodia.policies.cosmos3.transforms.canvas import Canvas
from embodia.policies.cosmos3.transforms.transform import Transform

_SHARE_OF_FREE_DISK = 0.5  # for both caches together; the rest is for checkpoints


class Caches:
    """This class holds a run's caches on disk, each of which covers a whole data set or is not used.

    Latents save the most work, so they get the disk first.
    """

    def __init__(self) -> None:
        self.latents: LatentCache | None = None
        self._pictures: dict[tuple[Dataset, str], PictureCache] = {}

    def open(
        self, settings: Cosmos3Config, data: Sequence[tuple[Transform, Windows]], latents: LatentCache
    ) -> None:
        """Start to use the caches that `settings` allows and that the disk has room for."""
        picture_caches = []
        if settings.cache_pictures:
            picture_caches = [_picture_caches(transform, windows.dataset) for transform, windows in data]
        latent_footprints = []
        if settings.reuses_latents:
            latent_footprints = [latents.footprint(transform, windows) for transform, windows in data]
        picture_footprints = [[cache.footprint() for cache in caches.values()] for caches in picture_caches]
        if not latent_footprints and not any(picture_footprints):
            return
        latents_fit, *pictures_fit = _which_fit([latent_footprints, *picture_footprints])
        self.latents = latents if settings.reuses_latents and latents_fit else None
        for caches in compress(picture_caches, pictures_fit):
            self._pictures |= caches

    def pictures(self, window: Window, camera: str) -> Tensor:
        """Return a window's uint8 [frames, height, width, 3], at the view's size or at the recorded one."""
        cache = self._pictures.get((window.dataset, camera))
        return torch.from_numpy(cache.pictures(window) if cache else window.pictures(camera))


def _which_fit(groups: Sequence[Sequence[Footprint]]) -> list[bool]:
    """Offer the disk to each group of caches in turn, and tell which of them fit as a whole."""
    folder = home() / "cache"
    folder.mkdir(parents=True, exist_ok=True)
    # What the caches hold counts as free, so that a restart or a later rank decides as the first did.
    present = sum(footprint.present for group in groups for footprint in group)
    room = _SHARE_OF_FREE_DISK * (shutil.disk_usage(folder).free + present)
    decisions = []
    for group in groups:
        needed = sum(footprint.full for footprint in group)
        already_full = all(footprint.present == footprint.full for footprint in group)
        fits = needed <= room or already_full
        if fits:
            room -= needed
        decisions.append(fits)
    return decisions


def _picture_caches(transform: Transform, dataset: Dataset) -> dict[tuple[Dataset, str], PictureCache]:
    """Return a cache for each of the data set's cameras whose pictures are worth caching."""
    size = transform.canvas.view_size
    return {
        (dataset, camera): PictureCache(dataset, camera, size, partial(_resize, transform.canvas))
        for camera in transform.config.cameras
        if picture_cache.is_worthwhile(dataset.picture_size(camera), size)
    }


def _resize(canvas: Canvas, picture: np.ndarray) -> np.ndarray:
    """Resize one uint8 [height, width, 3] exactly as the canvas would."""
    view = canvas.resized(torch.from_numpy(picture)[None])[0]
    return view.permute(1, 2, 0).to(torch.uint8).numpy()
