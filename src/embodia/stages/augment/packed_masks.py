"""This module keeps an episode's masks in little memory, so that several copies can use them."""

import math
import zlib
from collections.abc import Iterable, Iterator

import numpy as np


class PackedMasks:
    """This sequence holds boolean masks of one shape, in a few kilobytes apiece."""

    def __init__(self, masks: Iterable[np.ndarray] = ()) -> None:
        self._packed: list[bytes] = []
        self._shape: tuple[int, ...] = ()
        for mask in masks:
            self.append(mask)

    def append(self, mask: np.ndarray) -> None:
        """Add the next frame's mask."""
        self._shape = mask.shape
        self._packed.append(zlib.compress(np.packbits(mask).tobytes(), 1))

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self._unpacked, self._packed)

    def __reversed__(self) -> Iterator[np.ndarray]:
        return map(self._unpacked, reversed(self._packed))

    def _unpacked(self, packed: bytes) -> np.ndarray:
        bits = np.unpackbits(np.frombuffer(zlib.decompress(packed), np.uint8), count=math.prod(self._shape))
        return bits.reshape(self._shape).view(bool)
