"""A few evenly spaced pictures of a camera stand for all, in statistics, checks and previews."""

from collections.abc import Iterable, Iterator

import numpy as np
from PIL import Image

from embodia.datasets import limits, pictures
from embodia.datasets.episode import BadEpisode, Picture, reading

_FEWEST, _MOST = 8, 32
_SECONDS_APART = 2
_PREVIEW = (320, 180)


class Sample:
    def __init__(self, camera: str, frames: int, fps: float, *, previews: bool = False) -> None:
        self._camera, self._frames, self._previews = camera, frames, previews
        count = int(np.clip(frames / fps / _SECONDS_APART, _FEWEST, _MOST))
        self.steps = set(np.linspace(0, frames - 1, count).round().astype(int).tolist())
        self.histogram = np.zeros((3, 256), np.int64)
        self.thumbnails: dict[int, np.ndarray] = {}  # so coarse that a codec's noise averages out
        self.previews: dict[int, Image.Image] = {}

    def add(self, step: int, picture: Picture) -> None:
        image = Image.fromarray(np.ascontiguousarray(pictures.rgb(picture)))
        self.histogram += np.reshape(image.histogram(), (3, 256))
        self.thumbnails[step] = np.asarray(image.reduce(max(8, image.width // 32)))
        if self._previews:
            image.thumbnail(_PREVIEW)
            self.previews[step] = image

    def watch(self, footage: Iterable[Picture]) -> Iterator[Picture]:
        """Passes pictures on, takes its own, and checks their size and number."""
        count, size = 0, None
        with reading(f"camera {self._camera}"):
            for count, picture in enumerate(footage, start=1):
                if size is None:
                    limits.check_picture(*(size := pictures.size(picture)))
                if pictures.size(picture) != size:
                    raise BadEpisode(f"camera {self._camera} changes its size at step {count - 1}.")
                if count - 1 in self.steps:
                    self.add(count - 1, picture)
                yield picture
        if count != self._frames:
            raise BadEpisode(
                f"it has {self._frames} actions and {count} pictures from camera {self._camera}."
            )

    def take(self, footage: Iterable[Picture]) -> None:
        for _ in self.watch(footage):
            pass
