"""This module describes the failures of a pool's workers, and shows them to the user."""

import traceback
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from embodia.platform import progress
from embodia.platform.redaction import redacted

# The parts that a fault is put down to.
WORKER = "worker"
SERVICE = "service"

_LONGEST_SUMMARY = 300  # characters
_OUR_PACKAGE = Path(__file__).parents[2]


@dataclass(frozen=True)
class Fault:
    """A fault is one failed try at a job: an exception, a crash or a hang."""

    part: str  # WORKER or SERVICE
    reason: str
    final: bool = False  # the job is given up
    trace: str = ""  # the traceback, if there was an exception
    origin: Hashable = None  # equal for exceptions of one type from one place, whatever their messages

    @classmethod
    def of_exception(cls, part: str, error: BaseException) -> Self:
        """Describe an exception that was caught in this process."""
        places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
        # Our own code reaches the same line of a plug-in by several ways.
        outside = [place for place in places if not Path(place[0]).is_relative_to(_OUR_PACKAGE)]
        kind = type(error).__name__
        trace = "".join(traceback.format_exception(error))
        return cls(part, f"{kind}: {error}", trace=trace, origin=(kind, *outside, *places[-1:]))

    @classmethod
    def of_ray_error(cls, part: str, error: Any) -> Self:
        """Describe an error that Ray raised in place of an actor's answer."""
        from ray.exceptions import RayTaskError

        if not isinstance(error, RayTaskError):
            return cls(part, "its process died")
        # The actor lives, but could not unpickle the job or pickle the answer, as when an import fails.
        reason = f"{type(error.cause).__name__}: {error.cause}"
        return cls(part, reason, trace=error.traceback_str, origin=reason)

    @property
    def summary(self) -> str:
        """The reason as one short line, without secrets."""
        first, *others = redacted(self.reason).strip().splitlines()
        line = f"{first} ... {others[-1].strip()}" if others else first
        return line if len(line) <= _LONGEST_SUMMARY else f"{line[:_LONGEST_SUMMARY]} ..."


class Tracebacks:
    """This class shows the traceback of each distinct exception once, however often the exception recurs."""

    def __init__(self, say: Callable[[str], None] | None = None) -> None:
        self._say = say or progress.say
        self._shown: set[Hashable] = set()

    def show(self, fault: Fault) -> None:
        """Print the fault's traceback, unless it has none or it was shown before."""
        if fault.trace and fault.origin not in self._shown:
            self._shown.add(fault.origin)
            self._say(fault.trace.rstrip())
