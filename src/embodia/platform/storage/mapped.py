"""This module keeps large arrays in files that processes map, so that a node holds each in memory once.

The files are a cache. Those that no process maps are deleted, the least recently used first, as far as they
take more than `MOST_BYTES_UNUSED`.
"""

import fcntl
import hashlib
import mmap
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from filelock import FileLock

from embodia.platform import progress
from embodia.platform.storage.files import home, replacing

FEWEST_BYTES = 2**20  # a smaller array is not worth a file
MOST_BYTES_UNUSED = 8 * 2**30

_BYTES_PER_BLOCK = 2**21
_HUGE_PAGE = 2**21  # the kernel may map this many bytes around each one that is read

type Blocks = Callable[[], Iterable[np.ndarray]]  # yields the consecutive pieces of an array


class _CacheFault(Exception):
    """The cache's folder cannot be written to. The argument says why."""


def folder() -> Path:
    """Return the folder of the cache."""
    return home() / "cache/arrays"


def shared_array(key: Callable[[], object], dtype: np.dtype, length: int, blocks: Blocks) -> np.ndarray:
    """Return the array, [length], that `blocks` yields. Do not write to it.

    The `repr` of what `key` returns must change whenever the values do. One process writes the file, while
    the others wait. If it cannot be written, each process holds the array in its own memory.
    """
    size = length * dtype.itemsize
    if size >= FEWEST_BYTES:
        name = hashlib.sha256(repr((key(), dtype, length)).encode()).hexdigest()[:32]
        try:
            return np.frombuffer(_mapped(folder() / f"{name}.bin", size, blocks), dtype)
        except _CacheFault as fault:
            progress.say(
                f"warning: {folder()} cannot be written ({fault}), so this process holds {size / 2**20:,.0f} "
                "MiB in its own memory. Make room there, or point EMBODIA_HOME at another disk."
            )
    return np.concatenate([np.empty(0, dtype), *blocks()])


def read(array: np.ndarray, start: int, stop: int) -> np.ndarray:
    """Return a copy of a part of what `shared_array` gave, and leave the pages to the node's page cache.

    Pages that stayed mapped would count once for each rank, wherever a scheduler adds up resident sizes.
    """
    part = array[start:stop].copy()
    mapping = getattr(array.base, "obj", None)
    if isinstance(mapping, mmap.mmap) and len(part):
        first = max(start * array.itemsize // _HUGE_PAGE - 1, 0) * _HUGE_PAGE
        mapping.madvise(mmap.MADV_DONTNEED, first, part.nbytes + 3 * _HUGE_PAGE)
    return part


def sweep(array: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the start of each block of an array, and what `read` gives for it."""
    block_length = max(_BYTES_PER_BLOCK // array.itemsize, 1)
    for start in range(0, len(array), block_length):
        yield start, read(array, start, start + block_length)


def _mapped(path: Path, size: int, blocks: Blocks) -> mmap.mmap:
    """Map the file at `path`, after writing it if it is missing."""
    with suppress(OSError):
        return _map(path, size)
    lock = path.with_suffix(".lock")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(lock):
            with suppress(OSError):  # another process may have written it meanwhile
                return _map(path, size)
            _evict()
            mapping = _write_and_map(path, size, blocks)
            lock.unlink(missing_ok=True)
            return mapping
    except ConnectionError:
        raise  # the store that `blocks` reads from is at fault, and not the cache
    except OSError as error:
        raise _CacheFault(error.strerror or error) from error


def _map(path: Path, size: int) -> mmap.mmap:
    """Map a file of `size` bytes. The mapping holds a shared lock on it, which keeps it from eviction."""
    with path.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        if os.fstat(file.fileno()).st_size != size:
            raise OSError(f"{path.name} has the wrong size")
        with suppress(OSError):  # a cache that is read-only still serves
            os.utime(path)
        return mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)


def _write_and_map(path: Path, size: int, blocks: Blocks) -> mmap.mmap:
    # The file is not written through a mapping, as a full disk would then kill the process.
    with replacing(path) as scratch, scratch.open("w+b") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        for block in blocks():
            file.write(block.view(np.uint8).data)
        file.flush()
        os.fsync(file.fileno())
        return mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)


def _evict() -> None:
    """Delete what killed writers left, and the oldest of the unused files."""
    last_uses = {}
    for path in [*folder().glob("*.bin"), *folder().glob(".*.partial")]:
        with suppress(OSError):
            last_uses[path] = path.stat().st_mtime
    unused_bytes = 0
    for path in sorted(last_uses, key=last_uses.__getitem__, reverse=True):
        with suppress(OSError), path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # this fails for a file that is in use
            size = path.stat().st_size
            if path.suffix == ".bin" and unused_bytes + size <= MOST_BYTES_UNUSED:
                unused_bytes += size
            elif size:  # the writer of an empty file may be about to lock it
                path.unlink()
