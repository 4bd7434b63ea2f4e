"""A step's outcome is read from its exit status and its log."""

import contextlib
import json
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

_LAST_LINES, _WIDEST = 12, 200
_TEST = re.compile(r"^\S+\.py::(.+?) (PASSED|FAILED|ERROR|SKIPPED|XFAIL|XPASS)\b", re.M)


@dataclass(frozen=True)
class Outcome:
    status: Literal["passed", "failed", "skipped"]
    summary: str = ""
    seconds: float | None = None
    figures: dict = field(default_factory=dict)  # a benchmark's line of JSON
    details: tuple[str, ...] = ()


def read(kind, log, status, seconds):
    """The exit status is None for a step that reached its time limit."""
    tests, figures = _TEST.findall(log) if kind == "tests" else [], _last_json(log)
    counts = Counter(result.lower() for _, result in tests)
    summary = ", ".join(f"{count} {result}" for result, count in counts.items())
    details = [f"{result.lower():<8}{name}" for name, result in tests]
    if fault := _fault(status, said_something=bool(tests if kind == "tests" else figures)):
        last = [line[:_WIDEST] for line in log.splitlines() if line.strip()][-_LAST_LINES:]
        return Outcome("failed", f"{fault} {summary}".strip(), seconds, figures, (*details, *last))
    return Outcome("skipped" if counts["skipped"] else "passed", summary, seconds, figures, tuple(details))


def _fault(status, said_something):
    if status is None:
        return "It reached its time limit."
    if status < 0:
        return f"Signal {-status} ended it."
    if status:
        return f"Its exit status was {status}."
    return "" if said_something else "It gave no result."


def _last_json(log):
    """Warnings at a process's exit may follow the line, so it need not be the last."""
    for line in reversed(log.splitlines()):
        if line.startswith('{"'):
            with contextlib.suppress(ValueError):
                if "ratios" in (found := json.loads(line)) or "versions" in found:
                    return found
    return {}
