"""This module reads task texts back from a data set's tables, where other tools may have corrected them."""

from collections.abc import Collection
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from embodia.datasets import layout

_EPISODES = layout.EPISODES.format(chunk_index=0, file_index=0)


def parse_table(data: bytes, columns: list[str] | None = None) -> pa.Table:
    """Parse the bytes of a Parquet file, and raise one of Arrow's errors if they are damaged."""
    table = pq.ParquetFile(pa.BufferReader(data)).read(columns, use_threads=False)
    table.validate(full=True)
    return table


class StoredTasks:
    """This class finds each episode's task text as training does, by the `task_index` of its frames.

    `rebuilt` holds the tables that assembly would write, which stand in for the `unusable` files of `out`.

    Attributes:
        texts: Each episode's text, or the first of one that was recorded with several.
        are_as_rebuilt: Whether the rebuilt tables have the same texts under the same indices.
    """

    def __init__(self, out: Path, rebuilt: Path, unusable: Collection[str]) -> None:
        def usable(name: str) -> Path:
            return (rebuilt if name in unusable else out) / name

        self._faults: dict[str, str] = {}
        self._expected = _listed_texts(rebuilt / _EPISODES)
        self._listed = _listed_texts(usable(_EPISODES))
        table = _texts_by_index(usable(layout.TASKS))
        rebuilt_table = _texts_by_index(rebuilt / layout.TASKS)
        index_of = {text: index for index, text in rebuilt_table.items()}
        data_files = [f"data/{file.parent.name}/{file.name}" for file in rebuilt.glob("data/*/*.parquet")]
        indices: dict[int, int] = {}  # each episode's first
        for name in data_files:
            if name in unusable:
                continue
            as_rebuilt = _indices_by_episode(rebuilt / name)
            for episode, own in _indices_by_episode(out / name).items():
                indices[episode] = own[0]
                sound = [rebuilt_table[index] for index in as_rebuilt.get(episode, ())]
                if len(own) > 1 and list(map(table.get, own)) != sound:  # the ledger keeps only one text
                    self._faults[name] = f"episode {episode} has several tasks"
        if layout.TASKS not in unusable and not table.keys() >= set(indices.values()):
            self._faults[layout.TASKS] = "it lacks a task that frames refer to"

        self.texts = []
        known_texts = set(table.values())
        for number, (listed, expected) in enumerate(zip(self._listed, self._expected, strict=True)):
            if layout.TASKS in unusable or (number not in indices and listed in known_texts):
                self.texts.append(listed)
            else:
                self.texts.append(table.get(indices.get(number, index_of[expected]), expected))
        has_same_indices = all(index == index_of[self._expected[number]] for number, index in indices.items())
        self.are_as_rebuilt = self.texts == self._expected and has_same_indices and table == rebuilt_table

    def contradictions(self, recorded: list[str], changed: Collection[str]) -> dict[str, str]:
        """Say by file what keeps the `changed` files from giving each episode one text.

        `recorded` holds the texts that the episodes were converted with.
        """
        faults = dict(self._faults)
        if _EPISODES in changed:
            for number, listed in enumerate(self._listed):
                if listed not in (self.texts[number], self._expected[number], recorded[number]):
                    faults[_EPISODES] = f"episode {number} has another task there than in {layout.TASKS}"
        return faults


def _indices_by_episode(path: Path) -> dict[int, list[int]]:
    """Return the distinct task indices of each episode in a file of frames, in their order."""
    frames = parse_table(path.read_bytes(), ["episode_index", "task_index"])
    numbered = frames.append_column("row", pa.array(np.arange(len(frames))))
    firsts = numbered.group_by(frames.column_names).aggregate([("row", "min")]).sort_by("row_min")
    indices: dict[int, list[int]] = {}
    for row in firsts.to_pylist():
        indices.setdefault(row["episode_index"], []).append(row["task_index"])
    return indices


def _texts_by_index(path: Path) -> dict[int, str]:
    return layout.task_texts(parse_table(path.read_bytes()).to_pylist())


def _listed_texts(path: Path) -> list[str]:
    """Return the first text that a table of episodes lists for each."""
    listed = parse_table(path.read_bytes(), ["tasks"])["tasks"].to_pylist()
    return [texts[0] if texts else "" for texts in listed]
