"""This module samples a few of a camera's pictures, which stand for all in statistics, checks and pages."""

from collections.abc import Iterable, Iterator

import numpy as np
from PIL import Image

from embodia.datasets import limits, pictures
from embodia.datasets.episode import BadEpisode, Picture, reading

_FEWEST_PICTURES = 8
_MOST_PICTURES = 32
_SECONDS_APART = 2
_PREVIEW_SIZE = (320, 180)  # the largest width and height
_THUMBNAIL_WIDTH = 32  # cells, roughly
_SMALLEST_CELL = 8  # pixels a side, so that a codec's noise averages out


class PictureSample:
    """A sample summarises evenly spaced pictures of one camera, in an episode of `frames` frames.

    Attributes:
        steps: The frames that it wants.
        histogram: The count of each level in each RGB channel, int64 [3, 256].
        thumbnails: A very coarse RGB uint8 array of each sampled picture, by its step.
        previews: A small image of each sampled picture by its step, if previews were asked for.
    """

    def __init__(self, camera: str, frames: int, fps: float, *, previews: bool = False) -> None:
        self._camera = camera
        self._frames = frames
        self._keeps_previews = previews
        count = int(np.clip(frames / fps / _SECONDS_APART, _FEWEST_PICTURES, _MOST_PICTURES))
        self.steps = set(np.linspace(0, frames - 1, count).round().astype(int).tolist())
        self.histogram = np.zeros((3, 256), np.int64)
        self.thumbnails: dict[int, np.ndarray] = {}
        self.previews: dict[int, Image.Image] = {}

    def add(self, step: int, picture: Picture) -> None:
        """Add one picture to the sample, whether or not its step is among `steps`."""
        image = Image.fromarray(np.ascontiguousarray(pictures.rgb(picture)))
        self.histogram += np.reshape(image.histogram(), (3, 256))
        cell = max(_SMALLEST_CELL, image.width // _THUMBNAIL_WIDTH)
        self.thumbnails[step] = np.asarray(image.reduce(cell))
        if self._keeps_previews:
            image.thumbnail(_PREVIEW_SIZE)
            self.previews[step] = image

    def watch(self, footage: Iterable[Picture]) -> Iterator[Picture]:
        """Yield every picture, and add those at `steps`. Raise `BadEpisode` for a wrong size or count."""
        count = 0
        first_size = None
        with reading(f"camera {self._camera}"):
            for step, picture in enumerate(footage):
                if first_size is None:
                    first_size = pictures.size(picture)
                    limits.check_picture(*first_size)
                if pictures.size(picture) != first_size:
                    raise BadEpisode(f"camera {self._camera} changes its size at step {step}.")
                if step in self.steps:
                    self.add(step, picture)
                count = step + 1
                yield picture
        if count != self._frames:
            raise BadEpisode(
                f"it has {self._frames} actions and {count} pictures from camera {self._camera}."
            )

    def take(self, footage: Iterable[Picture]) -> None:
        """Sample and check all of the footage as `watch` does, for a caller that needs no pictures."""
        for _ in self.watch(footage):
            pass
