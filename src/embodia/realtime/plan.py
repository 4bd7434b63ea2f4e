"""This module decides when a planner is asked, and which instruction the policy has in the meantime.

Like the executor of chunks, it has no clock and no thread, so `eval`, `serve` and `drive` run the same rules.
"""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple, Self

from embodia.policies.planning import DONE, is_same
from embodia.schema import Schema


class Answer(NamedTuple):
    """An answer is what came of one question."""

    subtask: str | None  # or `DONE`. None means that the reply was unusable, or that there was none
    fault: str | None = None  # why there was no reply, as a sentence

    @classmethod
    def of_error(cls, error: BaseException) -> Self:
        """Return the answer to a question that raised an error."""
        return cls(None, f"The planner failed: {str(error).rstrip('.') or type(error).__name__}.")


class Tally(Schema):
    """A tally counts a planner's questions, and those after which the last subtask had to hold."""

    questions: int = 0
    late: int = 0  # still unanswered when the next was due
    failed: int = 0
    unusable: int = 0  # answered with something that names no subtask

    @classmethod
    def total(cls, tallies: Iterable["Tally"]) -> Self:
        """Add up several tallies."""
        counts: Counter[str] = Counter()
        for tally in tallies:
            counts.update(dict(tally))
        return cls(**counts)

    @property
    def has_lapses(self) -> bool:
        """Whether any question was not answered well and in time."""
        return bool(self.late or self.failed or self.unusable)

    @property
    def in_words(self) -> str:
        """A sentence with the counts."""
        asked = f"The planner was asked {'once' if self.questions == 1 else f'{self.questions} times'}"
        if not self.has_lapses:
            return f"{asked}."
        lapses = ", ".join(f"{count} {kind}" for kind, count in self if count and kind != "questions")
        return f"{asked}. The last subtask held where an answer was missing: {lapses}."


class Plan:
    """A plan holds the subtasks of one episode.

    At each step, `advance` the time, `receive` the answer if it has come, and `request` another if one
    `is_due`. Time has any unit and starts at 0. Only one question is open at a time.
    """

    def __init__(self, goal: str, interval: float) -> None:
        self.goal = goal
        self.so_far: list[str] = []  # the planner's subtasks, without repeats. The last is the present one
        self.followed: list[tuple[int, str]] = []  # each subtask that was acted on, with its first step
        self.is_done = False  # the planner's latest answer was that the goal is reached
        self.is_waiting = False
        self._interval = interval
        self._now = 0.0
        self._due_at = 0.0
        self._is_late = False
        self._counts: Counter[str] = Counter()

    @property
    def instruction(self) -> str:
        """The text for the policy: the last subtask, or the goal until there is one."""
        return self.so_far[-1] if self.so_far else self.goal

    @property
    def is_due(self) -> bool:
        """Whether the planner should be asked now."""
        return not self.is_waiting and self._now >= self._due_at

    @property
    def tally(self) -> Tally:
        """The counts so far."""
        return Tally(**self._counts)

    def advance(self, now: float) -> None:
        """Let time pass until `now`."""
        self._now = now
        if self.is_waiting and now > self._due_at and not self._is_late:
            self._is_late = True
            self._counts["late"] += 1

    def request(self) -> tuple[str, ...]:
        """Note that the planner is asked about this moment, and return the subtasks so far."""
        self._counts["questions"] += 1
        self._due_at = self._now + self._interval
        self._is_late = False
        self.is_waiting = True
        return tuple(self.so_far)

    def receive(self, answer: Answer) -> None:
        """Switch to the answer's subtask, however late it is. Without one, the last subtask holds."""
        self.is_waiting = False
        if answer.subtask is None:
            self._counts["failed" if answer.fault else "unusable"] += 1
            return
        self.is_done = answer.subtask == DONE
        if not self.is_done and not (self.so_far and is_same(answer.subtask, self.so_far[-1])):
            self.so_far.append(answer.subtask)

    def follow(self, step: int) -> str:
        """Return the instruction, and note that the robot acts on it from `step` on."""
        if self.followed and self.followed[-1][0] == step:
            self.followed.pop()  # no action came of it
        if self.so_far and not (self.followed and self.followed[-1][1] == self.instruction):
            self.followed.append((step, self.instruction))
        return self.instruction
