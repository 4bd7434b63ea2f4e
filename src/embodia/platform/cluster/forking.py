"""This module maps a function over a few items in a forked process.

A crash there costs only one item, and no cluster has to start.
"""

import ctypes
import multiprocessing
import os
import pickle
import signal
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from functools import cache
from typing import Any

import psutil

from embodia.platform import processes
from embodia.platform.storage import locks

_PR_SET_PDEATHSIG = 1  # Linux's request for a signal when the parent dies

_inherited: tuple[Callable[[Any], Any], locks.Permit | None]  # set in the child only


def map_forked[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], *, crashed: Callable[[Item], Result]
) -> Iterator[Result]:
    """Yield `function(item)` for each item in order, or `crashed(item)` for one that kills its process.

    An item is worked on only when its result is asked for.
    """
    waiting = deque(items)
    while waiting:
        try:
            with _child(function) as executor:
                while waiting:
                    yield executor.submit(_apply, waiting[0]).result()
                    waiting.popleft()
        except BrokenProcessPool:
            yield crashed(waiting.popleft())


@contextmanager
def _child(function: Callable[[Any], Any]) -> Iterator[ProcessPoolExecutor]:
    """Fork a process that applies `function`, and kill it after the block, even in the middle of an item."""
    # A new interpreter would import everything again, which takes longer than the work.
    fork = multiprocessing.get_context("fork")
    arguments = (os.getpid(), function, locks.current_permit())
    with ProcessPoolExecutor(1, fork, _set_up_child, arguments) as executor:
        with _free_to_fork():
            pid = executor.submit(os.getpid)
        child = psutil.Process(pid.result())
        try:
            yield executor
        finally:
            processes.kill_trees([child])


@contextmanager
def _free_to_fork() -> Iterator[None]:
    """Silence Python's warning about forking with threads, and lift its ban on a daemon's children.

    A worker of the caller's `multiprocessing.Pool` is a daemon. Its child cannot be orphaned, as it dies too.
    """
    process = multiprocessing.current_process()
    is_daemon = process.daemon
    process.daemon = False
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            yield
    finally:
        process.daemon = is_daemon


def _set_up_child(parent: int, function: Callable[[Any], Any], permit: locks.Permit | None) -> None:
    global _inherited
    _inherited = (function, permit)
    prctl = getattr(ctypes.CDLL(None), "prctl", None)
    if prctl:  # or the child would outlive a kill of its parent
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # the parent died before that request
        os._exit(1)
    for interruption in (signal.SIGINT, signal.SIGTERM):  # the parent ends the child
        signal.signal(interruption, signal.SIG_IGN)


@cache
def _own_copies() -> tuple[Callable[[Any], Any], locks.Permit | None]:
    """Return the function and the permit as a Ray worker gets them: without the parent's connections."""
    return pickle.loads(pickle.dumps(_inherited))


def _apply(item: Any) -> Any:
    try:
        function, permit = _own_copies()
        with locks.writing_under(permit):
            return function(item)
    except Exception as error:
        if _survives_pickling(error):
            raise
        # The executor would take an error that it cannot unpickle for a crash.
        raise RuntimeError(f"A worker failed:\n{traceback.format_exc()}") from None


def _survives_pickling(error: Exception) -> bool:
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return False
    return True
