"""Single pictures, and streams of them."""

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Protocol

import numpy as np
from PIL import Image

from embodia.datasets import limits
from embodia.datasets.card import Treatment
from embodia.datasets.episode import BadEpisode, Picture

_FLIPS = {"vertical": (0,), "horizontal": (1,), "both": (0, 1)}


class Footage(Protocol):
    """One camera's pictures. Counting them decodes none."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Picture]: ...


@dataclass(frozen=True)
class Stills:
    """Footage that is stored picture by picture, each as an array or as a JPEG or PNG file's bytes."""

    count: int
    read: Callable[[], Iterable[np.ndarray | bytes]]

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Picture]:
        return (decode(still) if isinstance(still, bytes) else still for still in self.read())

    def first(self, count: int) -> "Stills":
        return Stills(count, lambda: islice(self.read(), count))


def decode(data: bytes) -> np.ndarray:
    try:
        image = Image.open(io.BytesIO(data), formats=["JPEG", "PNG"])
        limits.check_picture(*image.size)
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    except Image.DecompressionBombError as error:
        raise BadEpisode(f"a picture is over the limit of {limits.LONGEST_SIDE} pixels a side.") from error
    except Image.UnidentifiedImageError as error:
        raise BadEpisode("a picture is neither JPEG nor PNG, or is damaged.") from error


def rgb(picture: Picture) -> np.ndarray:
    return picture if isinstance(picture, np.ndarray) else picture.to_ndarray(format="rgb24")


def size(picture: Picture) -> tuple[int, int]:
    """Width and height."""
    if isinstance(picture, np.ndarray):
        return picture.shape[1], picture.shape[0]
    return picture.width, picture.height


def pick(footage: Footage, rows: Sequence[int]) -> Iterator[Picture]:
    """The pictures at `rows`, which never go back."""
    pictures, position, picture = iter(footage), -1, None
    for row in rows:
        while position < row:
            picture, position = next(pictures, None), position + 1
        if picture is None:
            return
        yield picture


def treat(picture: Picture, treatment: Treatment) -> Picture:
    width, height = size(picture)
    if treatment.height and treatment.height < height:
        width, height = max(2, round(width * treatment.height / height / 2) * 2), treatment.height
        if isinstance(picture, np.ndarray):
            picture = np.asarray(Image.fromarray(picture).resize((width, height), Image.Resampling.BILINEAR))
        else:
            picture = picture.reformat(width, height, interpolation="AREA")
    if treatment.flip in _FLIPS:
        picture = np.flip(rgb(picture), _FLIPS[treatment.flip])
    if treatment.colour == "bgr":
        picture = rgb(picture)[..., ::-1]
    return picture
