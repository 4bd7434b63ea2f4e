"""SIGTERM as a request to save and end."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_asked = threading.Event()
asked = _asked.is_set


def listen(at_once: Callable[[], bool] = lambda: False) -> None:
    """From now on, SIGTERM only makes `asked` true. While `at_once()` is true, it also acts as Ctrl-C."""

    def heed(*_: object) -> None:
        _asked.set()
        if at_once():
            raise KeyboardInterrupt

    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, heed)


@contextmanager
def deferred(unless: Callable[[], bool] = lambda: False) -> Iterator[None]:
    """A SIGTERM during the block takes effect after it, as Ctrl-C would, or at once if `unless()` is true."""
    before = signal.getsignal(signal.SIGTERM)
    listen(unless)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, before or signal.SIG_DFL)
        was_asked = asked()
        _asked.clear()
    if was_asked:
        raise KeyboardInterrupt
