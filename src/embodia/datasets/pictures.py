"""This module handles single pictures, and the streams of them that a reader finds."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Protocol, runtime_checkable

import numpy as np
from PIL import Image

from embodia.datasets import colours
from embodia.datasets.card import FLIPPED_AXES, Treatment
from embodia.datasets.episode import Picture
from embodia.datasets.stills import FromBgr, KnownRgb, decode


class Footage(Protocol):
    """Footage is one camera's pictures in one episode. `Stills` and `Clip` are the usual kinds."""

    def __len__(self) -> int:
        """Count the pictures, without decoding any."""

    def __iter__(self) -> Iterator[Picture]:
        """Yield the pictures from the first on, each as uint8 [height, width, 3] or as a PyAV frame."""


@runtime_checkable
class _Selectable(Protocol):
    """This footage can pass over pictures for less than it costs to yield them, as a `Clip` can."""

    def only(self, indices: np.ndarray) -> Footage:
        """Return the footage of the pictures at these ascending indices."""


@dataclass(frozen=True)
class Stills:
    """Stills are footage that is stored picture by picture."""

    count: int
    # This starts from the first picture, and yields each as an array or as the bytes of a JPEG or PNG file.
    read: Callable[[], Iterable[np.ndarray | bytes]]

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Picture]:
        return (decode(still) if isinstance(still, bytes) else still for still in self.read())

    def first(self, count: int) -> "Stills":
        """Return the footage of only the first `count` pictures."""
        return Stills(count, lambda: islice(self.read(), count))


def rgb(picture: Picture) -> np.ndarray:
    """Return a picture as RGB uint8 [height, width, 3], by a decoded frame's own matrix and range."""
    if isinstance(picture, np.ndarray):
        return picture
    return colours.to_rgb(picture, exact=not colours.is_plain(picture))


def size(picture: Picture) -> tuple[int, int]:
    """Return a picture's width and height, in that order."""
    if isinstance(picture, np.ndarray):
        return picture.shape[1], picture.shape[0]
    return picture.width, picture.height


def pick(footage: Footage, rows: Sequence[int]) -> Iterator[Picture]:
    """Yield the pictures at `rows`, which may repeat but never go back. Stop early if the footage does."""
    if isinstance(footage, _Selectable):
        distinct_rows, positions = np.unique(np.array(rows, int), return_inverse=True)
        footage = footage.only(distinct_rows)
        rows = positions.tolist()
    remaining = iter(footage)
    picture = None
    position = -1
    for row in rows:
        while position < row:
            picture = next(remaining, None)
            position += 1
        if picture is None:
            return
        yield picture


def treat(picture: Picture, treatment: Treatment) -> Picture:
    """Turn a picture, scale it down, flip it and put its channels in RGB order, as `treatment` asks."""
    is_swapped = _is_swapped(picture, treatment)
    if treatment.rotate:
        picture = np.rot90(rgb(picture), -treatment.rotate // 90)  # NumPy turns anticlockwise
    if treatment.height:
        picture = _scale_down(picture, treatment.height)
    if treatment.flip in FLIPPED_AXES:
        picture = np.flip(rgb(picture), FLIPPED_AXES[treatment.flip])
    if is_swapped:
        picture = rgb(picture)[..., ::-1]
    return picture


def _is_swapped(picture: Picture, treatment: Treatment) -> bool:
    """Tell whether a picture's red and blue are swapped, given the stored order that a card names."""
    if isinstance(picture, KnownRgb):
        return False
    return treatment.colour == ("rgb" if isinstance(picture, FromBgr) else "bgr")


def _scale_down(picture: Picture, new_height: int) -> Picture:
    """Scale a taller picture to `new_height`, and to the even width that best keeps its proportions."""
    width, height = size(picture)
    if height <= new_height:
        return picture
    new_width = max(2, round(width * new_height / height / 2) * 2)
    if isinstance(picture, np.ndarray):
        return np.asarray(Image.fromarray(picture).resize((new_width, new_height), Image.Resampling.BILINEAR))
    return picture.reformat(new_width, new_height, interpolation="AREA")
