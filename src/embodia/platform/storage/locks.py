"""This module gives a folder one holder at a time: by a file lock on a disk, and by a lease in a bucket.

A holder that is killed lets go, but its workers may live on for a while. So workers write under a `Permit`,
which the next holder revokes before it starts to work.
"""

import _thread
import fcntl
import itertools
import os
import random
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from filelock import FileLock, Timeout

from embodia.errors import InputError
from embodia.platform import processes, progress
from embodia.platform.storage.files import is_remote, objects

RENEW_SECONDS = 2.0  # between two renewals of a lease, and between two checks of a permit
LEASE_SECONDS = 12.0  # after which a lease that was not renewed is free
SURVIVOR_SECONDS = 15.0  # how long a new holder waits for the workers of an earlier one to end

_SECONDS_BETWEEN_TRIES = 0.1


class Taken(Exception):
    """A living process holds the lock."""


class WorkersSurvive(Taken):
    """The lock's last holder is gone, but some of its workers are still at work."""


@dataclass(frozen=True)
class Permit:
    """A permit lets another process write for the holder of a lock, until the lock has a new holder."""

    lock: Path
    holder: str

    def is_revoked(self) -> bool:
        """Tell whether the lock has passed on. One that cannot be read counts as unchanged."""
        try:
            if is_remote(self.lock):
                lease = _read_lease(self.lock)
                return lease is None or lease.holder != self.holder
            return _writers_file(self.lock).read_text() != self.holder
        except OSError:  # the work itself will name the fault, or outlast it
            return False


_permit: ContextVar[Permit | None] = ContextVar("permit", default=None)


@contextmanager
def hold(path: Path) -> Iterator[None]:
    """Hold the lock at `path` during the block, or raise `Taken`."""
    holder = uuid.uuid4().hex
    outer = _permit.get()
    with _hold_lease(path, holder) if is_remote(path) else _hold_file(path, holder):
        _permit.set(Permit(path, holder))
        try:
            yield
        finally:
            _permit.set(outer)


def current_permit() -> Permit | None:
    """Return the permit to give to workers: that of the innermost lock which this thread holds, if any."""
    return _permit.get()


def writing_under(permit: Permit | None) -> AbstractContextManager[None]:
    """Let a worker write during the block. If the permit is revoked meanwhile, its process is killed."""
    return _writing_under(permit) if permit else nullcontext()


@contextmanager
def _writing_under(permit: Permit) -> Iterator[None]:
    with ExitStack() as stack:
        if not is_remote(permit.lock):
            with suppress(OSError):  # a node that does not see the folder is told so by the work itself
                fcntl.flock(stack.enter_context(_writers_file(permit.lock).open()), fcntl.LOCK_SH)
        # A new holder first revokes, and then waits for the shared lock. In the opposite order, either this
        # check fails or the new holder sees our lock.
        if permit.is_revoked():
            raise InputError(f"Another command took over {permit.lock}. Let it finish.")
        done = threading.Event()
        stack.callback(done.set)
        threading.Thread(target=_end_when_revoked, args=(permit, done), daemon=True).start()
        yield


def _end_when_revoked(permit: Permit, done: threading.Event) -> None:
    while not done.wait(RENEW_SECONDS):
        if permit.is_revoked() and not done.is_set():
            with suppress(OSError):  # whoever read our stderr may be dead
                progress.say(f"This worker ends, because its command no longer holds {permit.lock}.")
            processes.kill_trees([psutil.Process()])


def _writers_file(lock: Path) -> Path:
    """Return the file that names the lock's holder, on which workers keep a shared lock while they write."""
    return lock.with_name(f"{lock.name}.writers")


@contextmanager
def _hold_file(path: Path, holder: str) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(path, timeout=0).acquire()
    except Timeout as error:
        raise Taken from error
    with lock:
        _dismiss_earlier_workers(_writers_file(path), holder)
        yield


def _dismiss_earlier_workers(writers_file: Path, holder: str) -> None:
    """Revoke the permits of earlier holders, and wait until no worker writes under one."""
    # The name is overwritten in place, as the workers' locks are on this very file. All names are as long.
    descriptor = os.open(writers_file, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        os.write(descriptor, holder.encode())
        os.fsync(descriptor)  # for workers on other nodes
        if not _has_writers(descriptor):
            return
        progress.say(f"Waiting up to {SURVIVOR_SECONDS:g} s for the workers of an earlier command to end.")
        deadline = time.monotonic() + SURVIVOR_SECONDS
        while _has_writers(descriptor):
            if time.monotonic() > deadline:
                raise WorkersSurvive
            time.sleep(_SECONDS_BETWEEN_TRIES)
    finally:
        os.close(descriptor)


def _has_writers(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:  # this file system has no such locks
        return False
    fcntl.flock(descriptor, fcntl.LOCK_UN)
    return False


@contextmanager
def _hold_lease(path: Path, holder: str) -> Iterator[None]:
    with _Lease(path, holder) as was_abandoned:
        if was_abandoned:  # a bucket has no shared locks, so survivors get the time to check their permits
            time.sleep(2 * RENEW_SECONDS)
        yield


class _LeaseState(NamedTuple):
    """A lease's state is who holds it, and the version that changes with each renewal."""

    holder: str
    version: str


def _read_lease(path: Any) -> _LeaseState | None:
    try:
        head = path.head()
    except FileNotFoundError:
        return None
    return _LeaseState(head.metadata.get("holder", ""), head.version)


@contextmanager
def _turn_to_take(lease: Any, holder: str) -> Iterator[None]:
    """Let one taker of a lease at a time into the block, also in a store that has no conditional writes.

    Each writes a mark, and enters if it then sees no other. Of two, at least the later sees the earlier.
    """
    mark = lease.with_name(f"{lease.name}.takers") / holder
    first_seen: dict[str, float] = {}
    try:
        while True:
            mark.write_with_metadata(b"", {})
            others = {name.rpartition("/")[2] for name in objects(mark.parent)} - {holder}
            if not others:
                break
            mark.unlink(missing_ok=True)
            first_seen = {other: first_seen.get(other, time.monotonic()) for other in others}
            for other, since in first_seen.items():
                if time.monotonic() - since > LEASE_SECONDS:  # its taker was killed
                    mark.with_name(other).unlink(missing_ok=True)
            time.sleep(random.SystemRandom().uniform(0, RENEW_SECONDS))
        yield
    finally:
        with suppress(OSError):
            mark.unlink(missing_ok=True)


class _Lease:
    """A lease is an object that its holder keeps changing. One that stands still is free.

    So no clocks need agree. A holder that finds its lease taken over interrupts its own main thread.
    Conditional writes keep a taker or a renewal that comes late from overwriting it, if the store has them.
    """

    def __init__(self, path: Any, holder: str) -> None:
        self._path = path
        self._holder = holder
        self._renewals = itertools.count()
        self._ended = threading.Event()
        self._lost = False
        self._has_conditions = True
        self._renewer = threading.Thread(target=self._renew, daemon=True)

    def __enter__(self) -> bool:
        """Take the lease, and tell whether a dead holder had left it behind."""
        state = _read_lease(self._path)
        if state:
            state = self._wait_until_free(state)
        self._take(over=state)
        self._renewer.start()
        return state is not None

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._renewer.join()
        if self._lost:
            raise InputError(
                f"Another command took over {self._path} while this one was cut off or paused. Let it finish."
            ) from None
        with suppress(OSError):  # it runs out by itself
            if self._is_ours():
                self._path.unlink(missing_ok=True)

    def _take(self, over: _LeaseState | None) -> None:
        """Write the lease in place of the state `over`, or raise `Taken` if another was quicker."""
        with _turn_to_take(self._path, self._holder):
            if _read_lease(self._path) != over:
                raise Taken
            try:
                self._write(over)
            except OSError as error:
                if _read_lease(self._path) == over:
                    raise
                if not self._is_ours():  # the write may have landed though its answer was lost
                    raise Taken from error

    def _is_ours(self) -> bool:
        state = _read_lease(self._path)
        return state is not None and state.holder == self._holder

    def _wait_until_free(self, first: _LeaseState) -> _LeaseState | None:
        """Return the lease's state once it has run out, or None if it is given up. Raise if it is renewed."""
        deadline = time.monotonic() + LEASE_SECONDS
        progress.say(f"Waiting up to {LEASE_SECONDS:g} s to see if the holder of {self._path} lives.")
        state = _read_lease(self._path)
        while state == first and time.monotonic() < deadline:
            time.sleep(RENEW_SECONDS / 4)
            state = _read_lease(self._path)
        if state and state != first:
            raise Taken
        return state

    def _renew(self) -> None:
        while not self._ended.wait(RENEW_SECONDS):
            with suppress(OSError):  # the store may be back in time
                state = _read_lease(self._path)
                if state and state.holder != self._holder:
                    self._lost = True
                    _thread.interrupt_main()
                    return
                self._write(over=state)

    def _write(self, over: _LeaseState | None) -> None:
        """Write the lease, or fail if the store can tell that it has left the state `over`."""
        from embodia.platform.storage.stores import ConditionsUnsupported

        body = f"{self._holder} {next(self._renewals)}\n".encode()
        metadata = {"holder": self._holder}
        if self._has_conditions:
            try:
                self._path.write_if(over.version if over else None, body, metadata)
                return
            except ConditionsUnsupported:
                self._has_conditions = False
        self._path.write_with_metadata(body, metadata)
