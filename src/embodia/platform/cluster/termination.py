"""This module treats SIGTERM as a request to save and then end."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_asked = threading.Event()


def asked() -> bool:
    """Tell whether SIGTERM has come while this process was listening for it."""
    return _asked.is_set()


def listen(at_once: Callable[[], bool] = lambda: False) -> None:
    """Let SIGTERM only make `asked` true from now on. While `at_once()` is true, it also acts as Ctrl-C."""

    def on_sigterm(*_: object) -> None:
        _asked.set()
        if at_once():
            raise KeyboardInterrupt

    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_sigterm)


@contextmanager
def deferred(unless: Callable[[], bool] = lambda: False) -> Iterator[None]:
    """Hold a SIGTERM back until the block ends, unless `unless()` is true, and then act as on Ctrl-C."""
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
