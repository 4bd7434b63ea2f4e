"""This module keeps the pieces of a remote source that were just downloaded, for all processes of a node.

An episode is read more than once, and the episodes in one file share its index, so without this cache the
same bytes would be fetched again and again. A piece is a file on the disk, named START-STOP after its range.
"""

import errno
import fcntl
import hashlib
import os
import shutil
import socket
import uuid
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import tenacity

from embodia.errors import InputError
from embodia.platform.storage.files import home

BYTES_KEPT = max(2 << 30, (os.cpu_count() or 1) * (256 << 20))  # there is a worker on every core

_LARGEST_PIECE = 16 << 20
_READ_AHEAD_SHARE = 0.2  # of the bytes just before a piece. No more than that is fetched in vain
_BYTES_LOADED_AT_ONCE = 256 << 10
_BYTES_BETWEEN_TRIMS = 64 << 20
_ATTEMPTS = 20
_PIECES = "*-*"


class Downloads:
    """This class caches the pieces of one source's files, until the process that made it lets go of it.

    `smallest_piece` is the least that a request asks for. Requests grow as more of a file is read in order.
    """

    def __init__(self, smallest_piece: int) -> None:
        self.smallest_piece = smallest_piece
        self._name = uuid.uuid4().hex
        self._bytes_since_trim = 0
        weakref.finalize(self, shutil.rmtree, _node_folder() / self._name, ignore_errors=True)

    def read(self, key: str, size: int, fetch: Callable[[int, int], bytes], start: int, stop: int) -> bytes:
        """Return some bytes from `start` on, of a file of `size` bytes. `key` names it and its version."""
        digest = hashlib.sha256(key.encode(errors="backslashreplace")).hexdigest()[:32]
        folder = _node_folder() / self._name / digest
        retrying = tenacity.Retrying(  # another process may trim the cache, or fail to fetch a piece
            retry=tenacity.retry_if_exception_type(FileNotFoundError),
            stop=tenacity.stop_after_attempt(_ATTEMPTS),
            reraise=True,
        )
        count = max(stop - start, _BYTES_LOADED_AT_ONCE)
        try:
            data = retrying(lambda: _load(self._piece_at(folder, size, fetch, start, stop), start, count))
        except OSError as error:
            raise InputError(
                f"Downloads cannot be kept in {_node_folder()} ({error.strerror}). Free some space or set "
                "EMBODIA_HOME to another folder, then run this again."
            ) from error
        if self._bytes_since_trim > _BYTES_BETWEEN_TRIMS:
            self._bytes_since_trim = 0
            _trim()
        return data

    def _piece_at(
        self, folder: Path, size: int, fetch: Callable[[int, int], bytes], start: int, stop: int
    ) -> Path:
        """Return the piece that holds the byte at `start`, and fetch it unless another process does.

        A piece is made and locked before it is fetched, so that others wait for it and leave its range out.
        """
        folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            with (folder / "lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                spans = [_span(piece) for piece in folder.glob(_PIECES)]
                for span in spans:
                    if start in span:
                        return folder / f"{span.start}-{span.stop}"
                read_ahead = int(_unbroken_bytes_before(start, spans) * _READ_AHEAD_SHARE)
                length = min(max(stop - start, self.smallest_piece, read_ahead), _LARGEST_PIECE)
                end = min(start + length, size, *(span.start for span in spans if span.start > start))
                piece = folder / f"{start}-{end}"
                file = stack.enter_context(piece.open("wb"))
                fcntl.flock(file, fcntl.LOCK_EX)
            file.write(fetch(start, end))
        self._bytes_since_trim += end - start
        return piece


def _node_folder() -> Path:
    """Return this node's own folder, as several nodes may share EMBODIA_HOME."""
    return home() / "cache/downloads" / socket.gethostname()


def _span(piece: Path) -> range:
    start, stop = piece.name.split("-")
    return range(int(start), int(stop))


def _unbroken_bytes_before(position: int, spans: list[range]) -> int:
    """Return the length of the run of pieces that ends at `position`."""
    start_by_stop = {span.stop: span.start for span in spans}
    first = position
    while first in start_by_stop:
        first = start_by_stop[first]
    return position - first


def _load(piece: Path, start: int, count: int) -> bytes:
    """Wait for a piece, and return up to `count` bytes from `start` on. Remove one that failed."""
    span = _span(piece)
    with piece.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        if os.fstat(file.fileno()).st_size < len(span):
            piece.unlink()
            raise FileNotFoundError(errno.ENOENT, "a piece was cut short")
        os.utime(piece)
        file.seek(start - span.start)
        return file.read(min(count, span.stop - start))


def _trim() -> None:
    """Delete the pieces that were used longest ago, of any command, down to `BYTES_KEPT`."""
    statuses = {}
    for piece in _node_folder().glob(f"*/*/{_PIECES}"):
        with suppress(FileNotFoundError):
            statuses[piece] = piece.stat()
    total = 0
    for piece in sorted(statuses, key=lambda piece: statuses[piece].st_mtime_ns, reverse=True):
        total += statuses[piece].st_size
        if total > BYTES_KEPT:
            piece.unlink(missing_ok=True)
            if not any(piece.parent.glob(_PIECES)):
                shutil.rmtree(piece.parent, ignore_errors=True)
