"""A function over a few items, in a child process: a crash costs one item, and no cluster has to start."""

import ctypes
import os
import pickle
import signal
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, NoReturn

_PR_SET_PDEATHSIG = 1


def map_apart[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], *, crashed: Callable[[Item], Result]
) -> Iterator[Result]:
    """Yields results in order. An item that kills its process gets `crashed(item)`."""
    done = 0
    while done < len(items):
        with closing(_until_a_crash(function, items[done:])) as results:  # type: ignore[type-var]
            for result in results:
                done += 1
                yield result
        if done < len(items):
            yield crashed(items[done])
            done += 1


def _until_a_crash(function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
    ours, theirs = Pipe(duplex=False)
    # A new interpreter would import everything again, which takes longer than the work.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if not child:
        ours.close()
        _work(function, items, theirs)
    theirs.close()
    try:
        for _ in items:
            try:
                result, error = ours.recv()
            except (EOFError, OSError):
                return
            if error:
                raise error
            yield result
    finally:
        ours.close()
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def _work(function: Callable[[Any], Any], items: Sequence[Any], parent: Connection) -> NoReturn:
    try:
        if prctl := getattr(ctypes.CDLL(None), "prctl", None):  # or it would outlive a kill, with our locks
            prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        for interruption in (signal.SIGINT, signal.SIGTERM):  # the parent ends it
            signal.signal(interruption, signal.SIG_IGN)
        own = pickle.loads(pickle.dumps(function))  # as a worker gets it, without the parent's connections
        for item in items:
            parent.send((own(item), None))
    except BaseException as error:
        error.add_note(trace := traceback.format_exc())
        try:
            parent.send((None, pickle.loads(pickle.dumps(error))))
        except Exception:
            parent.send((None, RuntimeError(f"A worker failed:\n{trace}")))
    finally:
        os._exit(0)
