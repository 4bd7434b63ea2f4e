"""This module makes the pictures that go behind the robot: generated ones, or the user's."""

from collections.abc import Callable

import numpy as np
from PIL import Image, ImageOps

from embodia.datasets import stills
from embodia.datasets.episode import BadEpisode, reading
from embodia.errors import InputError
from embodia.platform.storage import Source
from embodia.policies.base_model import digest

type Size = tuple[int, int]  # height and width, in pixels

_SUFFIXES = (".jpg", ".jpeg", ".png")
_REPEATS = (2, 24)  # the fewest and the most times that a pattern repeats across a picture
_LEAST_ZOOM = 0.6  # the smallest share of each side of a user's picture that is shown


def generate(size: Size, rng: np.random.Generator) -> np.ndarray:
    """Draw a backdrop, uint8 [height, width, 3]: a pattern of two random colours, at a random contrast."""
    first, other = rng.uniform(0, 255, (2, 3))
    pattern = _PATTERNS[rng.integers(len(_PATTERNS))](size, rng)
    return (first + rng.random() * pattern[..., None] * (other - first)).round().astype(np.uint8)


def _plain(size: Size, rng: np.random.Generator) -> np.ndarray:
    return np.zeros(size)


def _gradient(size: Size, rng: np.random.Generator) -> np.ndarray:
    along, _ = _turned_axes(size, rng)
    return (along - along.min()) / (np.ptp(along) or 1)


def _stripes(size: Size, rng: np.random.Generator) -> np.ndarray:
    along, _ = _turned_axes(size, rng)
    return (1 + np.sin(2 * np.pi * _repeats(rng) * along)) / 2


def _checks(size: Size, rng: np.random.Generator) -> np.ndarray:
    return np.floor(_repeats(rng) * _turned_axes(size, rng)).sum(axis=0) % 2


def _blotches(size: Size, rng: np.random.Generator) -> np.ndarray:
    """Return smooth noise. Its two axes have scales of their own, so it ranges from clouds to wood grain."""
    coarse = rng.random((round(_repeats(rng)), round(_repeats(rng))), np.float32)
    return np.asarray(Image.fromarray(coarse).resize(size[::-1], Image.Resampling.BICUBIC)).clip(0, 1)


# Each returns the share of the second colour, from 0 to 1, as [height, width].
_PATTERNS: tuple[Callable[[Size, np.random.Generator], np.ndarray], ...] = (
    _plain,
    _gradient,
    _stripes,
    _checks,
    _blotches,
)


def _repeats(rng: np.random.Generator) -> float:
    return float(np.exp(rng.uniform(*np.log(_REPEATS))))


def _turned_axes(size: Size, rng: np.random.Generator) -> np.ndarray:
    """Return each pixel's place on two turned and shifted axes, [2, height, width], in picture lengths."""
    y, x = np.indices(size) / max(size) + rng.random((2, 1, 1))
    angle = rng.uniform(0, 2 * np.pi)
    return np.stack([x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)])


class PictureFolder:
    """This class draws backdrops from the JPEG and PNG files in a folder and its subfolders."""

    def __init__(self, folder: str) -> None:
        self._source = Source(folder)
        self._names = self._source.ending(*_SUFFIXES)
        if not self._names:
            raise InputError(f"{self._source} holds no JPEG or PNG file. Give `pictures` a folder with some.")
        self.fingerprint = digest([(name, self._source.stamp(name)[0]) for name in self._names])

    def draw(self, size: Size, rng: np.random.Generator) -> np.ndarray:
        """Return a random crop of a random picture, perhaps mirrored, as uint8 [height, width, 3]."""
        name = self._names[rng.integers(len(self._names))]
        try:
            with reading():
                image = Image.fromarray(stills.decode(self._source.read(name)))
        except BadEpisode as error:
            raise InputError(
                f"{self._source.locate(name)} cannot be a background: {error} Remove or replace it, and "
                "augment into a new folder."
            ) from error
        if rng.random() < 0.5:
            image = ImageOps.mirror(image)
        height, width = size
        scale = rng.uniform(_LEAST_ZOOM, 1) * min(image.height / height, image.width / width)
        left = rng.random() * (image.width - scale * width)
        top = rng.random() * (image.height - scale * height)
        box = (left, top, left + scale * width, top + scale * height)
        return np.asarray(image.resize((width, height), Image.Resampling.BICUBIC, box))
