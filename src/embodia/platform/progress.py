"""This module shows messages and progress bars. All go to stderr, which keeps stdout for results."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from rich import progress
from rich.console import Console

from embodia.platform.redaction import redacted

# Without markup, brackets in a path or a task stay as they were written.
console = Console(stderr=True, markup=False, highlight=False, emoji=False)

_SECONDS_BETWEEN_LINES = 15


def say(message: str) -> None:
    """Show a message to the user, without any secrets that it holds."""
    console.print(redacted(message), soft_wrap=True)


class Report(Protocol):
    """This callback updates a progress bar."""

    def __call__(self, done: int, note: str = "") -> None:
        """Show that `done` items are finished in all, with a note beside the bar."""


@contextmanager
def bar(title: str, total: int) -> Iterator[Report]:
    """Yield a callback that draws a progress bar in a terminal, or writes a line now and then to a log."""
    display = progress.Progress(
        progress.TextColumn("{task.description:<7}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.fields[note]}", markup=False),
        console=console,
        disable=not console.is_terminal,
    )
    task = display.add_task(title, total=total, note="")
    last_line_time = time.monotonic()

    def report(done: int, note: str = "") -> None:
        nonlocal last_line_time
        display.update(task, completed=done, note=note)
        if not display.disable:
            return
        if done == total or time.monotonic() - last_line_time > _SECONDS_BETWEEN_LINES:
            last_line_time = time.monotonic()
            say(f"{title}: {done}/{total} {note}".rstrip())

    if display.disable:
        yield report
    else:
        with display:
            yield report
