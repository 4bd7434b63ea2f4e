"""This module defines subtasks, which are the steps of a long task, each with an instruction of its own."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Literal

from pydantic import Field, NonNegativeInt

from embodia.schema import Schema

SUBTASK = "subtask"  # the name of a source's column of text that gives each row's subtask

# "expert" is a simulator's script. "source" says that the labels came with the recordings, from anyone.
type Labeller = Literal["person", "expert", "model", "source"]

# This says how each labeller's subtasks are described wherever they are shown.
CREDITS: dict[Labeller, str] = {
    "person": "set by a person",
    "expert": "from the expert",
    "model": "model-labelled",
    "source": "from the source",
}


class Subtask(Schema):
    """A subtask holds from its first frame until the next one starts, or else to the episode's end."""

    start: NonNegativeInt  # the first frame
    text: str = Field(min_length=1)  # the instruction
    by: Labeller  # who labelled it
    ALWAYS_STORED = ()

    @property
    def credit(self) -> str:
        """The words that say who labelled it."""
        return CREDITS[self.by]


type Subtasks = tuple[Subtask, ...]  # an episode's, in order. The frames before the first have no subtask


def from_starts(starts: Iterable[tuple[int, str | None]], by: Labeller) -> Subtasks:
    """Return the subtasks with these first frames and texts. A blank text lets the one before it hold."""
    texts = ((start, (text or "").strip()) for start, text in starts)
    return in_order(Subtask(start=start, text=text, by=by) for start, text in texts if text)


def from_rows(texts: Iterable[str | None], by: Labeller) -> Subtasks:
    """Return a subtask for each change in a column of texts. A blank cell lets the one before it hold."""
    starts: list[tuple[int, str]] = []
    for row, cell in enumerate(texts):
        text = (cell or "").strip()
        if text and (not starts or text != starts[-1][1]):
            starts.append((row, text))
    return from_starts(starts, by)


def in_order(subtasks: Iterable[Subtask]) -> Subtasks:
    """Sort subtasks by their first frames. Of several that start together, the last one given stays."""
    by_start = {subtask.start: subtask for subtask in subtasks}
    return tuple(by_start[start] for start in sorted(by_start))


def moved(subtasks: Sequence[Subtask], starts: Iterable[int], length: int) -> Subtasks:
    """Return the subtasks with other first frames, as far as they hold in an episode of `length` frames."""
    return in_order(
        subtask.model_copy(update={"start": max(int(start), 0)})
        for subtask, start in zip(subtasks, starts, strict=True)
        if start < length
    )


def within(subtasks: Sequence[Subtask], frames: range) -> Subtasks:
    """Return the subtasks that hold in `frames`, counted from the first of those frames."""
    return moved(subtasks, (subtask.start - frames.start for subtask in subtasks), len(frames))


def count_by_credit(episodes: Iterable[Subtasks]) -> dict[str, int]:
    """Count some episodes' subtasks by who labelled them, under the words of `CREDITS`."""
    return dict(Counter(subtask.credit for own in episodes for subtask in own).most_common())


def describe_credits(counts: Mapping[str, int]) -> str:
    """Return what `count_by_credit` gives as a phrase, such as "12 set by a person, 40 model-labelled"."""
    return ", ".join(f"{count:,} {credit}" for credit, count in counts.items())


def at(subtasks: Sequence[Subtask], frame: int) -> Subtask | None:
    """Return the subtask that holds at a frame, or None before the first."""
    begun = bisect_right(subtasks, frame, key=attrgetter("start"))
    return subtasks[begun - 1] if begun else None
