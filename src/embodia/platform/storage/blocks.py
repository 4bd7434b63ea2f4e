"""This module reads parts of a data set's file without downloading the whole.

Each process keeps the blocks that it used last in memory, as training comes back to them in any order.
"""

import errno
import threading
from collections import OrderedDict
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, cast

from embodia.platform.storage import stand_ins
from embodia.platform.storage.files import is_remote, read_range
from embodia.platform.storage.network import RemoteFile

BLOCK = 512 << 10  # bytes
BLOCKS_KEPT = 512

# A block's key is its file's path, that file's version and the block's number. The least recent comes first.
_kept: OrderedDict[tuple[str, str, int], bytes] = OrderedDict()
_lock = threading.Lock()


def open_seekable(path: Path) -> BinaryIO:
    """Open a file on a disk or in an object store to read and seek in. Refuse a stand-in for it."""
    if not is_remote(path):
        return stand_ins.open_local(path)
    head = cast(Any, path).head()
    file = cast(BinaryIO, RemoteFile(head.size, partial(_fetch, path, head.size, head.version)))
    if head.size <= BLOCK:  # a stand-in is small, and the only block is needed anyway
        stand_ins.refuse(str(path), file.read(stand_ins.HEAD_BYTES))
        file.seek(0)
    return file


def _fetch(path: Path, size: int, version: str, start: int, stop: int) -> bytes:
    """Return a long range of bytes as it is. For a short one, return the rest of the block it starts in."""
    if stop - start > BLOCK:  # a long one is a table's column, which is read only once
        return _read_exactly(path, start, stop)
    number, offset = divmod(start, BLOCK)
    key = (str(path), version, number)
    with _lock:
        block = _kept.pop(key, None)
    if not block:  # the lock is free meanwhile, so that other threads need not wait for the network
        block = _read_exactly(path, number * BLOCK, min((number + 1) * BLOCK, size))
    with _lock:
        _kept[key] = block
        while len(_kept) > BLOCKS_KEPT:
            _kept.popitem(last=False)
    return block[offset:]


def _read_exactly(path: Path, start: int, stop: int) -> bytes:
    data = read_range(path, start, stop)
    if len(data) != stop - start:
        raise ConnectionError(errno.EIO, "it changed or was cut off while it was read", str(path))
    return data
