"""This module finds the subtasks of a LeRobot data set's episodes, wherever LeRobot's tools have put them.

In the order of precedence, they lie in the column `language_persistent`, in a column `subtask_index` with
meta/subtasks.parquet, in the lists that SARM's annotator adds to meta/episodes, in a column of text called
`subtask`, or in several tasks of one episode.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import groupby, pairwise
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from embodia.datasets import language_column, subtasks
from embodia.datasets.episode import CAPTION_SEPARATOR, BadEpisode
from embodia.datasets.language_column import LABELLED, LANGUAGE, Cell
from embodia.datasets.readers import arrow, lerobot_tables
from embodia.datasets.readers.lerobot_meta import Metadata, computed_once
from embodia.datasets.readers.lerobot_tables import EPISODE_COLUMN
from embodia.datasets.recording import UNLABELLED_GAPS, Recording
from embodia.datasets.subtasks import SUBTASK, Subtasks
from embodia.platform.storage import Source

_INDEX = "subtask_index"
_TEXTS = "meta/subtasks.parquet"
_SARM_PREFIXES = ("dense_", "sparse_", "")  # the finest labels come first
_SARM_LISTS = ("subtask_names", "subtask_start_frames")
_LABEL_COLUMNS = (_INDEX, SUBTASK, "task_index")
_ROWS_AT_ONCE = 2**12

# These are the columns of meta/episodes that tell of subtasks.
EPISODE_COLUMNS = (LABELLED, *(prefix + name for prefix in _SARM_PREFIXES for name in _SARM_LISTS))


def may_have_any(features: Iterable[str], episodes: pa.Table) -> bool:
    """Tell from a data set's metadata alone whether its rows are worth searching for subtasks."""
    if {LANGUAGE, _INDEX, SUBTASK}.intersection(features):
        return True
    if set(EPISODE_COLUMNS).intersection(episodes.column_names):
        return True
    listed = episodes["tasks"].to_pylist() if "tasks" in episodes.column_names else ()
    return any(len(tasks or ()) > 1 for tasks in listed)


def of_all(root: Path, files: Sequence[Path]) -> dict[int, Subtasks]:
    """Return each episode's subtasks by its index. `files` hold the rows, in the order of the episodes."""
    meta = Metadata(Source(root), "")
    names = [file.relative_to(root).as_posix() for file in files]
    listed = {int(row["episode_index"]): row for row in meta.episodes}
    found = {}
    for episode, group in groupby(_pieces(meta, names), key=itemgetter(0)):
        _, tables, cells = zip(*group, strict=True)
        found[episode] = _of_episode(meta, pa.concat_tables(tables), cells[0], listed.get(episode, {}))
    return found


def add_to(
    recording: Recording, meta: Metadata, rows: lerobot_tables.Rows, episode: int, listed: Mapping[str, Any]
) -> None:
    """Give a recording its subtasks. `listed` has the episode's values in `EPISODE_COLUMNS`."""
    cell = _cell_of(meta, rows.files[0], episode) if LANGUAGE in meta.features else ()
    recording.subtasks = _of_episode(meta, rows.table, cell, listed)
    recording.unusable.pop(LANGUAGE, None)
    others = language_column.other_styles(cell)
    if others:
        recording.notes.append(f"Of '{LANGUAGE}', only the subtasks are kept, and not: {', '.join(others)}.")
    if recording.subtasks and not cell and _INDEX in rows.table.column_names:
        known = _subtask_texts(meta)
        labelled = [index in known for index in _indices(rows.table, _INDEX)]
        if any(earlier and not later for earlier, later in pairwise(labelled)):
            recording.notes.append(UNLABELLED_GAPS)


def _of_episode(meta: Metadata, rows: pa.Table, cell: Cell, listed: Mapping[str, Any]) -> Subtasks:
    """Return the subtasks of one episode, given its rows and its first frame's language rows."""
    if "timestamp" in rows.column_names:
        timestamps = _scalars(rows, "timestamp")
    else:
        timestamps = np.arange(len(rows)) / meta.fps
    return (
        language_column.parse(cell, timestamps, listed.get(LABELLED))
        or _from_indices(meta, rows)
        or subtasks.within(_from_sarm(listed), range(len(rows)))
        or _from_texts(rows)
        or _from_tasks(meta, rows)
    )


def _from_indices(meta: Metadata, rows: pa.Table) -> Subtasks:
    if _INDEX not in rows.column_names:
        return ()
    return subtasks.from_rows(map(_subtask_texts(meta).get, _indices(rows, _INDEX)), "source")


def _from_sarm(listed: Mapping[str, Any]) -> Subtasks:
    for prefix in _SARM_PREFIXES:
        names, starts = (listed.get(prefix + name) or () for name in _SARM_LISTS)
        if len(names) != len(starts):
            raise BadEpisode(
                f"meta/episodes does not give a first frame for each of its {prefix}subtask_names."
            )
        if names:
            return subtasks.from_starts(zip(map(int, starts), names, strict=True), "source")
    return ()


def _from_texts(rows: pa.Table) -> Subtasks:
    if SUBTASK not in rows.column_names or not arrow.is_text(rows[SUBTASK].type):
        return ()
    return subtasks.from_rows(rows[SUBTASK].to_pylist(), "source")


def _from_tasks(meta: Metadata, rows: pa.Table) -> Subtasks:
    if "task_index" not in rows.column_names or not np.ptp(_scalars(rows, "task_index")):
        return ()
    found = subtasks.from_rows(map(_task_texts(meta).get, _indices(rows, "task_index")), "source")
    return found if len(found) > 1 else ()


def _scalars(rows: pa.Table, name: str) -> np.ndarray:
    """Return a column of single numbers, which some writers store as lists of one."""
    column = rows[name].combine_chunks()
    return (column.flatten() if pa.types.is_nested(column.type) else column).to_numpy(zero_copy_only=False)


def _indices(rows: pa.Table, name: str) -> list[int]:
    return np.nan_to_num(_scalars(rows, name), nan=-1).astype(int).tolist()


@computed_once
def _task_texts(meta: Metadata) -> dict[int, str]:
    """Return the first wording of each task, as a subtask has only one."""
    return {index: text.partition(CAPTION_SEPARATOR)[0] for index, text in meta.tasks().items()}


@computed_once
def _subtask_texts(meta: Metadata) -> dict[int, str]:
    """Return the text of each subtask index. As with tasks, the text may be in an unnamed index."""
    if not meta.source.exists(meta.root + _TEXTS):
        return {}
    with arrow.open_parquet(meta.source, meta.root + _TEXTS) as file:
        rows = file.read(use_threads=False).to_pylist()
    return {int(row[_INDEX]): row.get(SUBTASK, row.get("__index_level_0__")) or "" for row in rows}


def _pieces(meta: Metadata, files: Sequence[str]) -> Iterator[tuple[int, pa.Table, Cell]]:
    """Yield each run of one episode's rows in a row group: the episode, the rows, and their language."""
    for name in files:
        with arrow.open_parquet(meta.source, name) as file:
            stored = file.schema_arrow.names
            columns = [key for key in (EPISODE_COLUMN, "timestamp", *_LABEL_COLUMNS) if key in stored]
            for group in range(file.num_row_groups):
                rows = file.read_row_group(group, columns, use_threads=False)
                episodes = _scalars(rows, EPISODE_COLUMN)
                starts = _run_starts(episodes)
                cells = _cells_at(file, group, starts)
                for (start, stop), cell in zip(pairwise([*starts, len(rows)]), cells, strict=True):
                    yield int(episodes[start]), rows[start:stop], cell


def _cell_of(meta: Metadata, name: str, episode: int) -> Cell:
    """Return the language rows of an episode that the data file `name` holds."""
    stamp = meta.source.stamp(name)
    for group in lerobot_tables.row_groups_holding(meta, name, episode):
        cells = _first_cells(meta, name, stamp, group)
        if cells and not meta.shares_files:  # the file is the episode's own, whatever index its rows have
            return next(iter(cells.values()))
        if episode in cells:
            return cells[episode]
    return ()


# The next episode is most often in the same row group. `stamp` keeps the cache from serving a changed file.
@lru_cache(maxsize=2)
def _first_cells(meta: Metadata, name: str, stamp: tuple[int, str], group: int) -> dict[int, Cell]:
    """Return the language rows of each episode in one row group."""
    with arrow.open_parquet(meta.source, name) as file:
        episodes = _scalars(file.read_row_group(group, [EPISODE_COLUMN], use_threads=False), EPISODE_COLUMN)
        starts = _run_starts(episodes)
        return dict(zip(episodes[starts].tolist(), _cells_at(file, group, starts), strict=True))


def _run_starts(episodes: np.ndarray) -> list[int]:
    return np.flatnonzero(np.diff(episodes, prepend=np.nan) != 0).tolist()


def _cells_at(file: pq.ParquetFile, group: int, rows: Sequence[int]) -> list[Cell]:
    """Return the language at some rows of a row group. Every frame repeats it, so no more is decoded."""
    if not rows or LANGUAGE not in file.schema_arrow.names:
        return [()] * len(rows)
    cells: list[Cell] = []
    first = 0
    for batch in file.iter_batches(min(rows[-1] + 1, _ROWS_AT_ONCE), [group], [LANGUAGE], use_threads=False):
        end = first + len(batch)
        cells += [batch[LANGUAGE][row - first].as_py() or () for row in rows if first <= row < end]
        if len(cells) == len(rows):
            break
        first = end
    return cells
