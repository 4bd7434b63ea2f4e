"""Reads parts of a file where it lies. Of remote files, a process keeps the blocks that it used last."""

import io
import threading
from collections import OrderedDict
from pathlib import Path
from typing import Any, BinaryIO, cast

from embodia.platform.storage.files import is_remote, read_range

BLOCK = 512 << 10
BLOCKS_KEPT = 512

_kept: OrderedDict[tuple[str, str, int], bytes] = OrderedDict()
_lock = threading.Lock()


def open_seekable(path: Path) -> BinaryIO:
    return cast(BinaryIO, _BlockFile(path)) if is_remote(path) else path.open("rb")


class _BlockFile(io.RawIOBase):
    def __init__(self, path: Path) -> None:
        about = cast(Any, path).request("head_object")
        self._path, self._size, self._version, self._position = path, about["ContentLength"], about["ETag"], 0

    def readinto(self, buffer: Any) -> int:
        start, stop = self._position, min(self._position + len(buffer), self._size)
        if stop <= start:
            return 0
        if stop - start > BLOCK:  # a column of a table, which is read once
            data = read_range(self._path, start, stop)
        else:
            numbers = range(start // BLOCK, (stop - 1) // BLOCK + 1)
            data = b"".join(self._block(n)[max(start - n * BLOCK, 0) : stop - n * BLOCK] for n in numbers)
        memoryview(buffer).cast("B")[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _block(self, number: int) -> bytes:
        key = (str(self._path), self._version, number)
        with _lock:
            block = _kept.pop(key, None)
        block = block or read_range(self._path, number * BLOCK, min((number + 1) * BLOCK, self._size))
        with _lock:
            _kept[key] = block
            while len(_kept) > BLOCKS_KEPT:
                _kept.popitem(last=False)
        return block

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
