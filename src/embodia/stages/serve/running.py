"""This module keeps a server running until it is stopped."""

import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager

from embodia.serving.background import in_background

_SECONDS_BETWEEN_LOOKS = 0.1


def until_stopped(
    listening: AbstractAsyncContextManager[None], stop: threading.Event, ready: Callable[[], object]
) -> None:
    """Listen until `stop` is set, or until SIGINT or SIGTERM. `ready` is called once clients can connect."""
    with _signals_setting(stop), in_background(listening) as serving:
        ready()
        # Waiting on `stop` would hold the lock that a signal needs.
        while not (stop.is_set() or serving.done()):
            time.sleep(_SECONDS_BETWEEN_LOOKS)


def address(scheme: str, host: str, bound: socket.socket) -> str:
    """Return the address at which clients reach a socket."""
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{bound.getsockname()[1]}"


@contextmanager
def _signals_setting(stop: threading.Event) -> Iterator[None]:
    """Make SIGINT and SIGTERM set `stop` during the block. Only the main thread can receive them."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = {
        number: signal.signal(number, lambda *_: stop.set()) for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
