"""Messages and progress, all on stderr."""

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
    console.print(redacted(message), soft_wrap=True)


class Report(Protocol):
    def __call__(self, done: int, note: str = "") -> None: ...


@contextmanager
def bar(title: str, total: int) -> Iterator[Report]:
    """A progress bar in a terminal, and a line now and then in a log."""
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
    last_line = time.monotonic()

    def report(done: int, note: str = "") -> None:
        nonlocal last_line
        display.update(task, completed=done, note=note)
        if display.disable and (done == total or time.monotonic() - last_line > _SECONDS_BETWEEN_LINES):
            last_line = time.monotonic()
            say(f"{title}: {done}/{total} {note}".rstrip())

    if display.disable:
        yield report
    else:
        with display:
            yield report
