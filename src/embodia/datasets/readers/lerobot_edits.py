"""This module applies the edits that a user made to a data set, when that data set is read as a source."""

import numpy as np

from embodia.datasets import checksums, subtasks
from embodia.datasets.edits import EDITS, Edit, Edits, ranges_within
from embodia.datasets.episode import ACTION, STATE
from embodia.datasets.readers.lerobot_meta import Metadata
from embodia.datasets.readers.lerobot_videos import at_rows
from embodia.datasets.recording import TASK, Recording
from embodia.platform.storage.files import parse_stored


def read(meta: Metadata) -> dict[int, Edit]:
    """Return the edits by episode index. The stored file counts the episodes from 0, without any gaps."""
    name = meta.root + EDITS
    if not meta.source.exists(name):
        return {}
    edits = parse_stored(meta.source.locate(name), meta.source.read_json(name), Edits)
    rows = sorted(meta.episodes, key=lambda row: row["episode_index"])
    edits.check(np.array([int(row["length"]) for row in rows]), meta.source.locate(meta.root))
    return {int(rows[number]["episode_index"]): edit for number, edit in edits.episodes.items()}


def apply(recording: Recording, edit: Edit, length: int) -> None:
    """Change a recording of `length` rows as the edit says."""
    if edit.subtasks is not None:
        recording.subtasks = edit.subtasks
    if edit.trim:
        _trim(recording, edit.frames(length))
    if edit.task is not None:
        recording.texts[TASK] = edit.task
        recording.later_tasks = {}
    if edit.success is not None:
        recording.success = edit.success


def _trim(recording: Recording, frames: range) -> None:
    if recording.trimmed_from is None and ACTION in recording.numbers:
        recording.trimmed_from = checksums.of_rows(recording.numbers[ACTION], recording.numbers.get(STATE))
    rows = np.array(frames)
    recording.numbers = {name: values[rows] for name, values in recording.numbers.items()}
    if "timestamp" in recording.numbers and recording.fps:
        recording.numbers["timestamp"] = recording.numbers["timestamp"] - frames.start / recording.fps
    recording.pictures = {name: at_rows(footage, rows) for name, footage in recording.pictures.items()}
    recording.keep_ranges = ranges_within(recording.keep_ranges, frames)
    recording.subtasks = subtasks.within(recording.subtasks, frames)
    tasks = {0: recording.texts[TASK]} | recording.later_tasks
    # The instruction that holds at the first frame is the last to start at or before it.
    tasks = {max(row - frames.start, 0): text for row, text in tasks.items() if row < frames.stop}
    recording.texts[TASK] = tasks.pop(0)
    recording.later_tasks = tasks
