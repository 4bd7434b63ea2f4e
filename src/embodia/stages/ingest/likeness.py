"""This module tells whether two videos show the same pictures, although each was encoded by itself."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import av
import numpy as np
from PIL import Image

from embodia.datasets import pictures
from embodia.datasets.card import Card
from embodia.datasets.episode import Picture
from embodia.platform.storage.blocks import open_seekable

_PICTURES = 4
_FIRST_FRAMES = 90  # the pictures are taken from these, as footage can only be read from its start
_CELL = 8  # pixels a side at least, so that a codec's noise averages out
_CELLS_ACROSS = 16  # at most
_CODEC_NOISE = 12  # in a cell, out of 255


def thumbnails(footage: Iterable[Picture], frames: int) -> list[np.ndarray]:
    """Return a few coarse pictures from the start of footage that has `frames` frames."""
    steps = np.linspace(0, min(frames, _FIRST_FRAMES) - 1, _PICTURES).astype(int).tolist()
    taken = []
    for step, picture in enumerate(islice(footage, steps[-1] + 1)):
        if step in steps:
            image = Image.fromarray(np.ascontiguousarray(pictures.rgb(picture)))
            taken.append(np.asarray(image.reduce(max(_CELL, image.width // _CELLS_ACROSS)), int))
    return taken


def video_thumbnails(path: Path, frames: int) -> list[np.ndarray]:
    """Return the thumbnails of one of our videos, or none if it is missing or damaged.

    The video is read as LeRobot reads it, which honours no tag for its colours or its rotation.
    """
    with (
        suppress(av.FFmpegError, IndexError, FileNotFoundError),
        open_seekable(path) as file,
        av.open(file, "r", "mp4") as container,
    ):
        return thumbnails((frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)), frames)
    return []


def look_alike(first: Sequence[np.ndarray], second: Sequence[np.ndarray], card: Card) -> bool:
    """Tell whether two lists of thumbnails differ by no more than the card's encoding explains."""
    if [thumbnail.shape for thumbnail in first] != [thumbnail.shape for thumbnail in second]:
        return False
    tolerance = max(_CODEC_NOISE, card.encoding.crf * 2 / 3)
    return all(np.abs(a - b).max() <= tolerance for a, b in zip(first, second, strict=True))
