"""SIGTERM as a request to save and end."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_asked = threading.Event()
asked = _asked.is_set


def listen() -> None:
    """From now on, SIGTERM only makes `asked` true."""
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, lambda *_: _asked.set())


@contextmanager
def deferred() -> Iterator[None]:
    """A SIGTERM during the block takes effect after it, as Ctrl-C would."""
    before = signal.getsignal(signal.SIGTERM)
    listen()
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, before or signal.SIG_DFL)
        was_asked = asked()
        _asked.clear()
    if was_asked:
        raise KeyboardInterrupt
