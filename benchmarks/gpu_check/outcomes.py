"""A step's outcome is read from its exit status and its log."""

import contextlib
import json
import math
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


def read(step, log, status, seconds):
    """The exit status is None for a step that reached its time limit."""
    tests, figures = _TEST.findall(log) if step.kind == "tests" else [], _last_json(log)
    counts = Counter(result.lower() for _, result in tests)
    summary = ", ".join(f"{count} {result}" for result, count in counts.items())
    details = [f"{result.lower():<8}{name}" for name, result in tests]
    said_something = bool(tests if step.kind == "tests" else figures)
    if fault := _fault(status, said_something) or _out_of_bounds(figures.get("ratios", {}), step.bounds):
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


def _out_of_bounds(ratios, bounds):
    return " ".join(
        f"The ratio {name} is {ratios.get(name, 'missing')}, and should be from {least} to {most}."
        for name, (least, most) in bounds.items()
        if not least <= ratios.get(name, math.nan) <= most
    )


def _last_json(log):
    """Warnings at a process's exit may follow the line, so it need not be the last."""
    for line in reversed(log.splitlines()):
        if line.startswith('{"'):
            with contextlib.suppress(ValueError):
                if "ratios" in (found := json.loads(line)) or "versions" in found:
                    return found
    return {}
