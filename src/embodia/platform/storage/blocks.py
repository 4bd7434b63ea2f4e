"""This module reads parts of a file without downloading the whole.

Each process caches the blocks of remote files that it used last.
"""

import io
import threading
from collections import OrderedDict
from pathlib import Path
from typing import Any, BinaryIO, cast

from embodia.arithmetic import ceil_div
from embodia.platform.storage.files import is_remote, read_range

BLOCK = 512 << 10  # bytes
BLOCKS_KEPT = 512

# A block's key is its file's path, that file's version and the block's number. The least recent comes first.
_kept: OrderedDict[tuple[str, str, int], bytes] = OrderedDict()
_lock = threading.Lock()


def open_seekable(path: Path) -> BinaryIO:
    """Open a file on a disk or in S3 to read and seek in."""
    return cast(BinaryIO, _BlockFile(path)) if is_remote(path) else path.open("rb")


class _BlockFile(io.RawIOBase):
    """This class reads an object in S3 as a file, through the cache of blocks."""

    def __init__(self, path: Path) -> None:
        head = cast(Any, path).request("head_object")
        self._path = path
        self._size = head["ContentLength"]
        self._version = head["ETag"]
        self._position = 0

    def readinto(self, buffer: Any) -> int:
        start = self._position
        stop = min(start + len(buffer), self._size)
        if stop <= start:
            return 0
        data = self._read_range(start, stop)
        memoryview(buffer).cast("B")[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _read_range(self, start: int, stop: int) -> bytes:
        """Return a range of bytes. A short one is cut from the cached blocks that it overlaps."""
        if stop - start > BLOCK:  # a long one is a table's column, which is read only once
            return read_range(self._path, start, stop)
        parts = []
        for number in range(start // BLOCK, ceil_div(stop, BLOCK)):
            block_start = number * BLOCK
            parts.append(self._block(number)[max(start - block_start, 0) : stop - block_start])
        return b"".join(parts)

    def _block(self, number: int) -> bytes:
        """Return a block from the cache, or else fetch it. Either way it becomes the most recent."""
        key = (str(self._path), self._version, number)
        with _lock:
            block = _kept.pop(key, None)
        if not block:  # the lock is free meanwhile, so that other threads need not wait for the network
            block = read_range(self._path, number * BLOCK, min((number + 1) * BLOCK, self._size))
        with _lock:
            _kept[key] = block
            while len(_kept) > BLOCKS_KEPT:
                _kept.popitem(last=False)
        return block

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
