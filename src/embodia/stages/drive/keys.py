"""This module reads the operator's keys without waiting, and turns signals into a request to stop."""

import os
import select
import signal
import sys
import termios
import threading
import time
import tty
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

STOP = "q"
SUCCESS = "s"
FAILURE = "f"
HOME = "h"
PAUSE = " "
TAKE_OVER = "\t"
ENTER = "\n"

_ESCAPE = "\x1b"
# A closed terminal, and Ctrl-Z, must not leave a robot with its last velocity either.
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGTSTP, signal.SIGQUIT)
_SECONDS_TO_STOP = 5  # a signal that is repeated after this long breaks off a stop that hangs


class Stopped(Exception):
    """This exception means that the operator has ended the session with a key."""


def terminal() -> int | None:
    """Return the file descriptor of the terminal that this process may read keys from, if there is one."""
    try:
        descriptor = sys.stdin.fileno()
    except (AttributeError, OSError, ValueError):  # a notebook or a service has no real input
        return None
    with suppress(OSError):
        if os.tcgetpgrp(descriptor) != os.getpgrp():  # a background job would be suspended for reading
            return None
    return descriptor if os.isatty(descriptor) else None


class Keys:
    """These are the keys that the operator presses. A signal, or the event `stop`, acts as the key `STOP`."""

    def __init__(self, stop: threading.Event) -> None:
        self._stop = stop
        self._descriptor = terminal()
        self._typed: deque[str] = deque()
        self._signalled_at: float | None = None

    @property
    def has_terminal(self) -> bool:
        """Whether there is anybody to ask."""
        return self._descriptor is not None

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Take keys one by one during the block, and catch the signals if this is the main thread."""
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in _SIGNALS:
                    before = signal.getsignal(number)
                    if number != signal.SIGHUP or before != signal.SIG_IGN:  # as under nohup
                        signal.signal(number, self._on_signal)
                        stack.callback(signal.signal, number, before or signal.SIG_DFL)
            if self._descriptor is not None:
                stack.callback(_restore, self._descriptor, tty.setcbreak(self._descriptor))
                _disable_flow_control(self._descriptor)
            yield

    def pressed(self) -> str | None:
        """Return the next key in lower case, or None. Once a stop is asked for, every call gives `STOP`."""
        self._read()
        if self._is_stopping:
            return STOP
        return self._typed.popleft() if self._typed else None

    def discard(self) -> None:
        """Forget what was typed ahead, so that an early Enter cannot set a robot moving."""
        self._read()
        self._typed.clear()

    def raise_if_stopped(self) -> None:
        """Raise `KeyboardInterrupt` after a signal, and `Stopped` after any other request to stop."""
        self._read()
        if self._signalled_at is not None:
            raise KeyboardInterrupt
        if self._is_stopping:
            raise Stopped

    @property
    def _is_stopping(self) -> bool:
        return self._signalled_at is not None or self._stop.is_set()

    def _read(self) -> None:
        if self._descriptor is None or not select.select([self._descriptor], [], [], 0)[0]:
            return
        text = ""
        with suppress(OSError):
            text = os.read(self._descriptor, 1024).decode(errors="ignore").lower().replace("\r", ENTER)
        if text.startswith((f"{_ESCAPE}[", f"{_ESCAPE}o")):  # an arrow or a function key
            return
        if not text or STOP in text or _ESCAPE in text:  # no text means that the terminal has closed
            self._stop.set()
        self._typed.extend(text)

    def _on_signal(self, *_: object) -> None:
        if self._signalled_at is None:
            self._signalled_at = time.monotonic()
        elif time.monotonic() - self._signalled_at > _SECONDS_TO_STOP:
            raise KeyboardInterrupt


def _disable_flow_control(descriptor: int) -> None:
    """Keep Ctrl-S from freezing the output, as the next message would then freeze the control loop."""
    input_flags, *other_attributes = termios.tcgetattr(descriptor)
    termios.tcsetattr(descriptor, termios.TCSANOW, [input_flags & ~termios.IXON, *other_attributes])


def _restore(descriptor: int, attributes: list) -> None:
    with suppress(termios.error):  # the terminal has closed
        termios.tcsetattr(descriptor, termios.TCSAFLUSH, attributes)
