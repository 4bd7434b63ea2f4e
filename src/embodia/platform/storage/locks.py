"""One holder at a time, and a killed holder lets go: a file lock on a disk, and a lease in S3."""

import _thread
import contextlib
import itertools
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from embodia.errors import InputError
from embodia.platform import progress
from embodia.platform.storage.files import is_remote

RENEW_SECONDS = 2.0
LEASE_SECONDS = 12.0


class Taken(Exception):
    """A living process holds the lock."""


@contextlib.contextmanager
def hold(path: Path) -> Iterator[None]:
    if is_remote(path):
        with _Lease(path):
            yield
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(path, timeout=0).acquire()
    except Timeout as error:
        raise Taken from error
    with lock:
        yield


class _Lease:
    """An object that its holder keeps changing. One that stands still is free, so no clocks need agree."""

    def __init__(self, path: Any) -> None:
        self._path, self._holder, self._beats = path, uuid.uuid4().hex, itertools.count()
        self._ended, self._lost = threading.Event(), False
        self._renewer = threading.Thread(target=self._renew, daemon=True)

    def __enter__(self) -> None:
        if seen := self._read():
            deadline = time.monotonic() + LEASE_SECONDS
            progress.say(f"Waiting up to {LEASE_SECONDS:g} s to see if the holder of {self._path} lives.")
            while (now := self._read()) == seen and time.monotonic() < deadline:
                time.sleep(RENEW_SECONDS / 4)
            if now and now != seen:
                raise Taken
            seen = now
        try:
            self._write(seen)
        except OSError as error:
            if self._read() != seen:  # another was quicker
                raise Taken from error
            raise
        self._renewer.start()

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._renewer.join()
        if self._lost:
            raise InputError(
                f"Another command took over {self._path} while this one was cut off or paused. Let it finish."
            ) from None
        with contextlib.suppress(OSError):  # it runs out by itself
            if (seen := self._read()) and self._is_ours(seen):
                self._path.unlink(missing_ok=True)

    def _renew(self) -> None:
        while not self._ended.wait(RENEW_SECONDS):
            with contextlib.suppress(OSError):  # the store may be back in time
                if (seen := self._read()) and not self._is_ours(seen):
                    self._lost = True
                    _thread.interrupt_main()
                    return
                self._write(seen)

    def _is_ours(self, about: dict[str, str]) -> bool:
        return about["holder"] == self._holder

    def _read(self) -> dict[str, str] | None:
        try:
            about = self._path.request("head_object")
        except FileNotFoundError:
            return None
        metadata = {name.lower(): value for name, value in about["Metadata"].items()}
        return {"holder": metadata.get("holder", ""), "tag": about["ETag"]}

    def _write(self, over: dict[str, str] | None) -> None:
        """Fails if the object is no longer as it was seen."""
        condition = {"IfMatch": over["tag"]} if over else {"IfNoneMatch": "*"}
        body = f"{self._holder} {next(self._beats)}\n".encode()
        self._path.request("put_object", Body=body, Metadata={"holder": self._holder}, **condition)
