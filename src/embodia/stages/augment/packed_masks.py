"""This module keeps an episode's masks in little memory, so that several copies can use them."""

import zlib
from collections.abc import Iterable, Iterator

import numpy as np


class PackedMasks:
    """This sequence holds masks of one size, each bool [height, width], in a few kilobytes apiece."""

    def __init__(self, masks: Iterable[np.ndarray] = ()) -> None:
        self._packed: list[bytes] = []
        self._shape = (0, 0)
        for mask in masks:
            self.append(mask)

    def append(self, mask: np.ndarray) -> None:
        """Add the next frame's mask."""
        self._shape = mask.shape
        self._packed.append(zlib.compress(np.packbits(mask).tobytes(), 1))

    def __iter__(self) -> Iterator[np.ndarray]:
        height, width = self._shape
        for packed in self._packed:
            bits = np.unpackbits(np.frombuffer(zlib.decompress(packed), np.uint8), count=height * width)
            yield bits.reshape(height, width).view(bool)
