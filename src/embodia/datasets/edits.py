"""This module defines the edits that a user makes to a data set's episodes, and stores them beside it.

An edit changes no table and no video. Whatever reads the data set applies the edits as it reads.
"""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
from pydantic import Field, NonNegativeInt, field_validator

from embodia.datasets.subtasks import Subtasks
from embodia.errors import InputError
from embodia.platform.storage.files import read_stored, write_json
from embodia.schema import Schema, stable_json
from embodia.wording import counted

# The file has a folder of its own, as the data set's fingerprint covers the files directly in meta/.
EDITS = "meta/edits/edits.json"

type Ranges = list[tuple[int, int]]  # stretches of frames, each [start, end)


class Edit(Schema):
    """An edit holds all that the user has changed in one episode. A default leaves it as it was recorded."""

    dropped: bool = False
    task: str | None = None
    success: bool | None = None
    trim: tuple[NonNegativeInt, NonNegativeInt] | None = None  # the recorded frames that stay, [start, end)
    cut_findings: tuple[str, ...] = ()  # the recording's findings that lie in the frames which are cut off
    held_out: bool = False
    subtasks: Subtasks | None = None  # these replace all the recorded ones, and count recorded frames
    ALWAYS_STORED = ()

    @field_validator("task")
    @classmethod
    def _refuse_surrogates(cls, task: str | None) -> str | None:
        if task is not None and not is_unicode(task):
            raise ValueError("it is not valid text")
        return task

    @property
    def keeps_start(self) -> bool:
        """Whether the episode still begins with its first recorded frame."""
        return self.trim is None or self.trim[0] == 0

    def frames(self, length: int) -> range:
        """Return the frames that stay, of an episode that was recorded with `length` frames."""
        return range(length)[slice(*self.trim)] if self.trim else range(length)


class Edits(Schema):
    """These are the edits of one data set, by the number of the episode."""

    version: int = 1
    episodes: dict[NonNegativeInt, Edit] = Field(default_factory=dict)
    ALWAYS_STORED = ("episodes",)

    @classmethod
    def read(cls, root: Path) -> Self:
        """Return the edits of the data set at `root`, which are empty if it was never edited."""
        path = root / EDITS
        return read_stored(path, cls) if path.exists() else cls()

    def write(self, root: Path) -> None:
        """Store these as the edits of the data set at `root`. The caller holds the data set's lock."""
        write_json(root / EDITS, self.as_stored())

    def as_stored(self) -> dict[str, Any]:
        """Return the edits as JSON values, without the fields that change nothing."""
        return {"version": self.version} | self.model_dump(mode="json", exclude_defaults=True)

    def of(self, episode: int) -> Edit:
        """Return an episode's edit."""
        return self.episodes.get(episode, _UNCHANGED)

    def changed(self, changes: Mapping[int, Mapping[str, Any]]) -> Self:
        """Return these edits with other values for some fields of some episodes."""
        episodes = dict(self.episodes)
        for episode, values in changes.items():
            episodes[int(episode)] = Edit.model_validate(self.of(episode).model_dump() | dict(values))
        edited = {episode: edit for episode, edit in sorted(episodes.items()) if edit != _UNCHANGED}
        return type(self)(episodes=edited)

    def having(self, flag: str) -> list[int]:
        """List the episodes whose edit sets `flag`, which is "dropped", "held_out" or "trim"."""
        return [episode for episode, edit in self.episodes.items() if getattr(edit, flag)]

    def kept(self, episode_count: int) -> np.ndarray:
        """Return the numbers of the episodes that are not dropped."""
        return np.setdiff1d(np.arange(episode_count), self.having("dropped")).astype(np.int64)

    @property
    def digest(self) -> str | None:
        """A hash of the edits, or None if there are none."""
        return hashlib.sha256(stable_json(self).encode()).hexdigest()[:16] if self.episodes else None

    def check(self, lengths: np.ndarray, root: Path | str, trims_of: Iterable[int] | None = None) -> None:
        """Refuse edits that do not fit episodes of these lengths. `trims_of` limits whose trims count."""
        if max(self.episodes, default=-1) >= len(lengths):
            raise InputError(
                f"{root} has {counted('episode', len(lengths))}, and its edits name episode "
                f"{max(self.episodes)}, so they were made for other data. Delete {EDITS} there, and edit the "
                "data set again."
            )
        for episode in self.episodes if trims_of is None else trims_of:
            edit = self.of(episode)
            if not edit.dropped and edit.trim and not edit.frames(lengths[episode]):
                raise InputError(
                    f"Episode {episode} of {root} now has {lengths[episode]} frames, and its trim has none. "
                    f"Undo the trim with: embodia edit {root} --episodes {episode} --trim :"
                )

    def first_frames(self, episode_count: int) -> np.ndarray:
        """Return the recorded frame at which each episode starts, [episodes]."""
        first_frames = np.zeros(episode_count, np.int64)
        for episode, edit in self.episodes.items():
            if edit.trim:
                first_frames[episode] = edit.trim[0]
        return first_frames

    def applied_to(self, episodes: pa.Table) -> pa.Table:
        """Return the table meta/episodes with the edited lengths, tasks, outcomes, keep ranges and findings.

        A dropped episode keeps its row, so that every episode keeps its number.
        """
        if not self.episodes:
            return episodes
        types = {
            "length": pa.int64(),
            "tasks": pa.list_(pa.string()),
            "success": pa.bool_(),
            "keep_ranges": pa.list_(pa.list_(pa.int64())),
        }
        if "findings" in episodes.column_names:
            types["findings"] = pa.list_(pa.string())
        columns = {name: episode_column(episodes, name) for name in types}
        for episode, edit in self.episodes.items():
            frames = edit.frames(columns["length"][episode])
            columns["length"][episode] = len(frames)
            columns["keep_ranges"][episode] = ranges_within(columns["keep_ranges"][episode], frames)
            if edit.task is not None:
                columns["tasks"][episode] = [edit.task]
            if edit.success is not None:
                columns["success"][episode] = edit.success
            if edit.cut_findings and "findings" in columns:
                recorded = columns["findings"][episode] or ()
                columns["findings"][episode] = [name for name in recorded if name not in edit.cut_findings]
        episodes = episodes.drop_columns([name for name in types if name in episodes.column_names])
        for name, values in columns.items():
            episodes = episodes.append_column(name, pa.array(values, types[name]))
        return episodes


_UNCHANGED = Edit()


def is_unicode(text: str) -> bool:
    """Tell whether a text can be stored. A command line in another encoding arrives with surrogates."""
    return text.encode(errors="replace").decode() == text


def episode_column(episodes: pa.Table, name: str) -> list:
    """Return each episode's value in a column of meta/episodes, or None for each if it lacks the column."""
    return episodes[name].to_pylist() if name in episodes.column_names else [None] * len(episodes)


def ranges_within(ranges: Iterable[tuple[int, int]] | None, frames: range) -> Ranges | None:
    """Return what lies in `frames` of an episode's keep ranges, counted from the first of those frames."""
    if ranges is None:
        return None
    cut = [(max(start, frames.start), min(end, frames.stop)) for start, end in ranges]
    return [(start - frames.start, end - frames.start) for start, end in cut if start < end]
