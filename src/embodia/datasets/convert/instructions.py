"""This module finds an episode's instructions in a recording: its task, any later tasks, and its subtasks."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from embodia.datasets import subtasks
from embodia.datasets.card import Card
from embodia.datasets.convert.clock import Clock
from embodia.datasets.episode import CAPTION_SEPARATOR
from embodia.datasets.recording import TASK, Recording, note_on_changing_text
from embodia.datasets.subtasks import SUBTASK, Subtasks


def task(recording: Recording, card: Card) -> str:
    """Return the instruction, which joins the distinct wordings in the card's texts and in `TASK`."""
    return _join_wordings(recording.texts.get(name, "") for name in (*card.task, TASK))


def _join_wordings(texts: Iterable[str]) -> str:
    wordings = (wording.strip() for text in texts for wording in text.split(CAPTION_SEPARATOR))
    return CAPTION_SEPARATOR.join(filter(None, dict.fromkeys(wordings)))


@dataclass(frozen=True)
class Instructions:
    """This class gives a recording's instructions on the `frames` of a clock that make up the episode."""

    recording: Recording
    card: Card
    clock: Clock
    frames: np.ndarray

    def tasks(self) -> dict[int, str]:
        """Return each task by the frame at which it starts. The first starts at frame 0."""
        tasks = {0: task(self.recording, self.card)}
        later = self.recording.later_tasks or self._changes_of_task()
        for row, text in sorted(later.items()):
            frame = self._frame_of(row)
            if frame < len(self.frames):
                tasks[frame] = _join_wordings([text])
        return tasks

    def subtasks(self) -> Subtasks:
        """Return the reader's subtasks, or those in a column `subtask`, or else the tasks if they change."""
        recording = self.recording
        if recording.timed_subtasks:
            seconds, texts = zip(*sorted(recording.timed_subtasks.items()), strict=True)
            starts = np.maximum(self.clock.frames_at(np.array(seconds)) - self.frames[0], 0)
            timed = subtasks.from_starts(zip(starts.tolist(), texts, strict=True), "source")
            return subtasks.within(timed, range(len(self.frames)))
        by_row = recording.subtasks or subtasks.from_rows(self._column(SUBTASK), "source")
        if by_row:
            return subtasks.moved(by_row, [self._frame_of(own.start) for own in by_row], len(self.frames))
        tasks = {frame: text.partition(CAPTION_SEPARATOR)[0] for frame, text in self.tasks().items()}
        return subtasks.from_starts(tasks.items(), "source") if len(set(tasks.values())) > 1 else ()

    def notes(self) -> list[str]:
        """Return the recording's notes, without those on texts whose changes are kept after all."""
        kept = [name for name in (*self.card.task, TASK, SUBTASK) if self._column(name)]
        untrue = set(map(note_on_changing_text, kept))
        return [note for note in self.recording.notes if note not in untrue]

    def _column(self, name: str) -> list[str]:
        """Return a text's value in each of the action's rows, or nothing if it does not have one for each."""
        texts = self.recording.row_texts.get(name, [])
        return texts if len(texts) == len(self.recording.numbers[self.card.action[0].source]) else []

    def _changes_of_task(self) -> dict[int, str]:
        """Return the task from each later row on at which one of its wordings changes."""
        names = (*self.card.task, TASK)
        changes = {name: subtasks.from_rows(self._column(name), "source")[1:] for name in names}

        def wording(name: str, row: int) -> str:
            latest = subtasks.at(changes[name], row)
            return latest.text if latest else self.recording.texts.get(name, "")

        rows = {change.start for own in changes.values() for change in own}
        return {row: _join_wordings(wording(name, row) for name in names) for row in rows}

    def _frame_of(self, row: int) -> int:
        """Return the first frame that shows one of the action's rows, or a later one."""
        source = self.card.action[0].source
        rows = self.clock.rows(source, len(self.recording.numbers[source]))
        assert rows is not None
        return int(np.searchsorted(rows[self.frames], row))
