"""This module keeps resized pictures on disk, so that a frame is decoded once and not for each window.

The pictures are stored without loss, in blocks of frames. A file holds each frame's CRC-32, then the frames.
"""

import contextlib
import hashlib
import math
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from embodia.datasets.dataset import Dataset
from embodia.datasets.video import decoding
from embodia.datasets.windows import Window
from embodia.platform.storage.files import home, replacing

_FRAMES_PER_BLOCK = 16
_CHECKSUM_BYTES = 4


def is_worthwhile(recorded: tuple[int, int], size: tuple[int, int]) -> bool:
    """Tell whether a camera's pictures shrink. At their full size, they would take too much disk."""
    return math.prod(size) < math.prod(recorded)


class Footprint(NamedTuple):
    """A cache takes `full` bytes of disk in the end, of which about `present` are written already."""

    full: int
    present: int

    @classmethod
    def of(cls, folder: Path, full: int, bytes_per_file: int) -> Self:
        """Count the files in `folder`, as asking for the size of each would take long on a network's disk."""
        file_count = sum(len(files) for _, _, files in folder.walk())
        return cls(full, min(file_count * bytes_per_file, full))


class PictureCache:
    """A picture cache serves one camera of one data set, at one size. Threads and ranks share its files."""

    def __init__(
        self, dataset: Dataset, camera: str, size: tuple[int, int], resize: Callable[[np.ndarray], np.ndarray]
    ) -> None:
        """Make a cache whose `resize` brings one uint8 picture to `size`, which is a height and a width."""
        self._dataset = dataset
        self._camera = camera
        self._resize = resize
        self._shape = (*size, 3)
        name = _digest(dataset.fingerprint, camera, size, decoding.REVISION)
        self.folder = home() / "cache/pictures" / name

    def footprint(self) -> Footprint:
        """Return the disk that the whole data set takes."""
        frame_bytes = math.prod(self._shape)
        frames = int(self._dataset.lengths.sum())
        return Footprint.of(self.folder, frames * frame_bytes, _FRAMES_PER_BLOCK * frame_bytes)

    def pictures(self, window: Window) -> np.ndarray:
        """Return what `window.pictures` does, resized."""
        length = int(self._dataset.lengths[window.episode])
        start = window.frame - window.shape.past
        stop = window.frame + window.shape.future + 1
        out = np.empty((stop - start, *self._shape), np.uint8)

        # Only frames low..high-1 lie inside the episode.
        low = max(start, 0)
        high = min(stop, length)
        for block_start in range(low - low % _FRAMES_PER_BLOCK, high, _FRAMES_PER_BLOCK):
            block = range(block_start, min(block_start + _FRAMES_PER_BLOCK, length))
            begin = max(low, block.start)
            end = min(high, block.stop)
            self._fill(out[begin - start : end - start], window.episode, block, begin - block_start)

        # Outside the episode, its first or last picture repeats.
        out[: low - start] = out[low - start]
        out[high - start :] = out[high - start - 1]
        return out

    def _fill(self, out: np.ndarray, episode: int, block: range, skipped: int) -> None:
        """Fill `out` with a block's frames after the first `skipped`."""
        # A replaced video leaves the data set's fingerprint as it was.
        video = _digest(self._dataset.video_stamp(self._camera, episode))
        path = self.folder / f"{episode}-{video}/{block.start}.rgb"
        if not _read(path, len(block), skipped, out):
            recorded = decoding.frame_buffer(len(block), *self._dataset.picture_size(self._camera))
            self._dataset.decode(self._camera, episode, block.start, recorded)
            frames = np.ascontiguousarray(np.stack([self._resize(picture) for picture in recorded]))
            _write(path, frames)
            out[:] = frames[skipped : skipped + len(out)]


def _digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


def _checksums(frames: np.ndarray) -> bytes:
    return np.array([zlib.crc32(frame.data) for frame in frames], "<u4").tobytes()


def _read(path: Path, frames_in_block: int, skipped: int, out: np.ndarray) -> bool:
    """Fill `out` from a block's file, and tell whether that was there and undamaged."""
    header_bytes = _CHECKSUM_BYTES * frames_in_block
    try:
        with path.open("rb") as file:
            header = file.read(header_bytes)
            checksums = header[_CHECKSUM_BYTES * skipped : _CHECKSUM_BYTES * (skipped + len(out))]
            file.seek(header_bytes + skipped * out[0].nbytes)
            return file.readinto(out.data) == out.nbytes and checksums == _checksums(out)
    except OSError:
        return False


def _write(path: Path, frames: np.ndarray) -> None:
    # On a full disk, the block is decoded again next time.
    with contextlib.suppress(OSError), replacing(path) as scratch, scratch.open("wb") as file:
        file.write(_checksums(frames))
        file.write(frames.data)
