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
from embodia.datasets.picture_cache import PictureCache
from embodia.datasets.windows import Window, Windows
from embodia.platform.storage.files import home
from embodia.policies.cosmos3.config import Cosmos3Config
from embodia.policies.cosmos3.latents import LatentCache
from embodia.policies.cosmos3.transforms.canvas import Canvas
from embodia.policies.cosmos3.transforms.transform import Transform

_SHARE_OF_FREE_DISK = 0.5  # for both caches together; the rest is for checkpoints


class Caches:
    """Each cache holds a whole data set or is not used. Latents save the most, so they get the disk first."""

    def __init__(self) -> None:
        self.latents: LatentCache | None = None
        self._pictures: dict[tuple[Dataset, str], PictureCache] = {}

    def open(
        self, settings: Cosmos3Config, data: Sequence[tuple[Transform, Windows]], latents: LatentCache
    ) -> None:
        """Start to use the caches that `settings` allows and that the disk has room for."""
        pictures = [
            _picture_caches(transform, windows.dataset)
            for transform, windows in data
            if settings.cache_pictures
        ]
        # Each entry is used or left out as a whole. The first is for the latents.
        wanted = [[latents.footprint(*one) for one in data if settings.reuses_latents]]
        wanted += [[cache.footprint() for cache in caches.values()] for caches in pictures]
        if not any(wanted):
            return
        (home() / "cache").mkdir(parents=True, exist_ok=True)
        # What the caches hold counts as free, so that a restart or a later rank decides as the first did.
        present = sum(footprint.present for entry in wanted for footprint in entry)
        room = _SHARE_OF_FREE_DISK * (shutil.disk_usage(home() / "cache").free + present)
        used = []
        for entry in wanted:
            full = sum(footprint.full for footprint in entry)
            used.append(full <= room or all(footprint.present == footprint.full for footprint in entry))
            room -= full * used[-1]
        self.latents = latents if settings.reuses_latents and used[0] else None
        for caches in compress(pictures, used[1:]):
            self._pictures |= caches

    def pictures(self, window: Window, camera: str) -> Tensor:
        """Return a window's uint8 [frames, height, width, 3], at the view's size or at the recorded one."""
        cache = self._pictures.get((window.dataset, camera))
        return torch.from_numpy(cache.pictures(window) if cache else window.pictures(camera))


def _picture_caches(transform: Transform, dataset: Dataset) -> dict[tuple[Dataset, str], PictureCache]:
    size = transform.canvas.view_size
    return {
        (dataset, camera): PictureCache(dataset, camera, size, partial(_resize, transform.canvas))
        for camera in transform.convention.cameras
        if picture_cache.is_worthwhile(dataset.picture_size(camera), size)
    }


def _resize(canvas: Canvas, picture: np.ndarray) -> np.ndarray:
    return canvas.resized(torch.from_numpy(picture)[None])[0].permute(1, 2, 0).to(torch.uint8).numpy()
