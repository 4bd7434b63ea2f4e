"""This module assembles staged episodes into a LeRobot v3 data set.

Assembly is the half of writing a data set that is serial. It numbers the episodes, moves their videos into
place, and writes the tables and the metadata.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from safetensors.numpy import load

from embodia.datasets import language_column, layout
from embodia.datasets.convert import metadata, names, staging, statistics
from embodia.datasets.convert.metadata import Columns
from embodia.datasets.convert.staging import Staged
from embodia.datasets.episode import ACTION, IMAGES, STATE
from embodia.datasets.findings import units
from embodia.platform.storage.blocks import open_seekable
from embodia.platform.storage.files import each, move, replacing, write_json

_BYTES_PER_FILE = 100 * 2**20
_ROWS_PER_GROUP = 2**16
_VALUES_AT_ONCE = 2**26  # for statistics, which take a few columns at a time in a large data set
_EPISODES_AT_ONCE = 32


@dataclass(frozen=True)
class _Frames:
    """This record holds what the sweep over the episodes' frames wrote and gathered."""

    data_files: list[Path]
    episode_rows: list[dict[str, Any]]  # each episode's row of meta/episodes
    histograms: dict[str, np.ndarray]  # each camera's, summed over the episodes
    bounds: list[units.Bounds]  # each episode's


def assemble(out: Path, episodes: Sequence[tuple[Path, Staged]], side_file: layout.SideFile) -> None:
    """Make `out` a data set of `episodes`, each of which is a staged folder with its summary.

    This can be called again, after a kill or with more episodes.
    """
    write_json(out / layout.INFO, write_all_but_info(out, episodes, side_file))


def write_all_but_info(
    out: Path, episodes: Sequence[tuple[Path, Staged]], side_file: layout.SideFile
) -> dict[str, Any]:
    """Assemble a data set up to its last file, meta/info.json, and return what belongs in that."""
    (out / layout.INFO).unlink(missing_ok=True)
    summaries = [summary for _, summary in episodes]
    tasks = list(dict.fromkeys(task for summary in summaries for task in summary.tasks))
    task_indices = {task: index for index, task in enumerate(tasks)}
    columns = _all_columns(summaries)

    fps = side_file.embodiment.fps
    frames = _write_frames(out, episodes, columns, task_indices, fps)
    for stale in set(out.glob("data/*/*")) - set(frames.data_files):  # LeRobot reads every file there
        stale.unlink()

    mismatches = units.mismatches(
        side_file.embodiment, [episode.source for episode in summaries], frames.bounds
    )
    in_other_units = {index for mismatch in mismatches for index in mismatch.episodes}
    notes = side_file.notes | {mismatch.note: len(mismatch.episodes) for mismatch in mismatches}
    episode_table = metadata.episode_table(frames.episode_rows, summaries, in_other_units)
    _write_table(out / layout.EPISODES.format(**layout.file_indices(0)), episode_table)
    task_table = pd.DataFrame({"task_index": task_indices.values()}, index=pd.Index(tasks, name="task"))
    _write_table(out / layout.TASKS, pa.Table.from_pandas(task_table))
    info = metadata.info(side_file, columns, summaries, len(tasks))
    write_json(out / layout.STATS, _statistics(frames, columns, summaries, info))
    write_json(out / layout.SIDE_FILE, side_file.model_copy(update={"notes": notes}))
    for leftover in list(out.glob("meta/**/.*.partial")):  # from an attempt that was killed
        leftover.unlink()
    return info


def _write_frames(
    out: Path,
    episodes: Sequence[tuple[Path, Staged]],
    columns: Columns,
    task_indices: dict[str, int],
    fps: float,
) -> _Frames:
    """Write the data files and move the videos into place, in a single sweep over the episodes."""
    summaries = [summary for _, summary in episodes]
    data_files: list[Path] = []
    episode_rows = []
    bounds = []
    histograms = {camera: np.zeros((3, 256), np.int64) for camera in summaries[0].cameras}
    labels = names.usual_labels(summaries)
    has_subtasks = any(episode.subtasks for episode in summaries)
    pending_tables = []
    pending_bytes = 0
    first_frame = 0
    for index, (episode, arrays) in enumerate(zip(summaries, _collect(out, episodes), strict=True)):
        for camera in histograms:
            histograms[camera] += arrays[IMAGES + camera]
        bounds.append(units.bounds(arrays))
        episode_rows.append(metadata.episode_row(episode, index, first_frame, len(data_files), fps))
        ordered = arrays | names.reordered_extras(arrays, episode, labels)
        frame_tasks = _frame_tasks(episode, task_indices)
        table = _frame_table(ordered, columns, index, first_frame, frame_tasks, fps)
        if has_subtasks:
            language = language_column.column(episode.subtasks, table["timestamp"].to_numpy())
            table = table.append_column(language_column.LANGUAGE, language)
        pending_tables.append(table)
        pending_bytes += table.nbytes
        first_frame += episode.length
        if pending_bytes >= _BYTES_PER_FILE or index == len(episodes) - 1:
            path = out / layout.DATA.format(**layout.file_indices(len(data_files)))
            _write_table(path, pa.concat_tables(pending_tables))
            data_files.append(path)
            pending_tables = []
            pending_bytes = 0
    return _Frames(data_files, episode_rows, histograms, bounds)


def _collect(out: Path, episodes: Sequence[tuple[Path, Staged]]) -> Iterator[dict[str, np.ndarray]]:
    """Move each episode's videos into the data set, and yield its arrays."""

    def collect_episode(index: int) -> dict[str, np.ndarray]:
        folder, episode = episodes[index]
        for camera in episode.cameras:
            video = folder / f"{camera}.mp4"
            if video.exists():  # or else an earlier assembly has moved it
                move(
                    video, out / layout.VIDEO.format(video_key=IMAGES + camera, **layout.file_indices(index))
                )
        return load((folder / staging.ARRAYS).read_bytes())

    for indices in batched(range(len(episodes)), _EPISODES_AT_ONCE):
        yield from each(collect_episode, indices, out)


def _all_columns(episodes: Sequence[Staged]) -> Columns:
    """Return the dtype and the width of every column that some episode has.

    A column on which the episodes differ becomes float64 and as wide as the widest, with NaN in the gaps.
    """
    forms_by_key = defaultdict(list)
    for episode in episodes:
        for key, form in episode.columns.items():
            forms_by_key[key].append(form)
    columns = {}
    for key, forms in forms_by_key.items():
        if len(forms) == len(episodes) and len(set(forms)) == 1:
            columns[key] = forms[0]
        else:
            columns[key] = ("float64", max(width for _, width in forms))
    return columns


def _write_table(path: Path, table: pa.Table) -> None:
    with replacing(path) as scratch:
        pq.write_table(table, scratch, row_group_size=_ROWS_PER_GROUP)


def _frame_tasks(episode: Staged, task_indices: dict[str, int]) -> np.ndarray:
    """Return the task index of each of an episode's frames."""
    frame_tasks = np.full(episode.length, task_indices[episode.task], np.int64)
    for frame, task in sorted(episode.later_tasks.items()):
        frame_tasks[frame:] = task_indices[task]
    return frame_tasks


def _frame_table(
    arrays: dict[str, np.ndarray],
    columns: Columns,
    episode_index: int,
    first_frame: int,
    frame_tasks: np.ndarray,
    fps: float,
) -> pa.Table:
    """Return one episode's rows of a data file. `first_frame` counts the frames of all earlier episodes."""
    steps = np.arange(len(arrays[ACTION]))
    table = {}
    for key, (dtype, width) in columns.items():
        values = arrays.get(key, np.empty((len(steps), 0))).astype(dtype, copy=False)
        if values.shape[1] < width:
            values = np.pad(values, [(0, 0), (0, width - values.shape[1])], constant_values=np.nan)
        # LeRobot stores a vector of one value as a scalar.
        table[key] = values[:, 0] if width == 1 else pa.FixedSizeListArray.from_arrays(values.ravel(), width)
    table["timestamp"] = (steps / fps).astype(np.float32)
    table["frame_index"] = steps
    table["episode_index"] = np.full_like(steps, episode_index)
    table["index"] = first_frame + steps
    table["task_index"] = frame_tasks
    return pa.table(table)


def _statistics(
    written: _Frames, columns: Columns, episodes: Sequence[Staged], info: dict[str, Any]
) -> dict[str, Any]:
    """Return the contents of meta/stats.json."""
    frames = sum(episode.length for episode in episodes)
    by_feature = {}
    for key, (_, width) in columns.items():
        by_feature[key] = statistics.of_numbers(_column_blocks(written.data_files, key, width, frames))
        if key in (ACTION, STATE):
            column_names = info["features"][key]["names"]
            by_feature[key] = statistics.safe_to_train_on(by_feature[key], key, column_names)
    for camera, histogram in written.histograms.items():
        sampled = sum(episode.cameras[camera].sampled for episode in episodes)
        by_feature[IMAGES + camera] = statistics.of_pictures(histogram, sampled)
    return by_feature


def _column_blocks(files: Sequence[Path], key: str, width: int, frames: int) -> Iterator[np.ndarray]:
    """Read a feature back as blocks of [frames, a few columns], so that it need not fit in memory whole."""

    def read(file: Path) -> np.ndarray:
        with open_seekable(file) as stream, pq.ParquetFile(stream) as table:
            column = table.read([key], use_threads=False).column(key).combine_chunks()
        values = column.flatten() if width > 1 else column
        return values.to_numpy(zero_copy_only=False).reshape(-1, width)

    block_width = max(1, _VALUES_AT_ONCE // frames)
    for start in range(0, width, block_width):
        # A slice that is not copied would keep all of its file's columns in memory.
        yield np.concatenate([read(file)[:, start : start + block_width].copy() for file in files])
