"""This module assembles staged episodes into a LeRobot v3 data set.

Assembly is the half of writing a data set that is serial. It numbers the episodes, moves their videos into
place, and writes the tables and the metadata.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from safetensors.numpy import load

from embodia.datasets import layout
from embodia.datasets.card import CardPart
from embodia.datasets.convert import staging, statistics
from embodia.datasets.convert.staging import Staged
from embodia.datasets.episode import ACTION, IMAGES, STATE
from embodia.datasets.findings import FINDINGS
from embodia.embodiment import Parts
from embodia.platform.storage.blocks import open_seekable
from embodia.platform.storage.files import each, move, replacing, write_json

Columns = dict[str, tuple[str, int]]  # each numeric feature's dtype and width

_BYTES_PER_FILE = 100 * 2**20
_ROWS_PER_GROUP = 2**16
_VALUES_AT_ONCE = 2**26  # for statistics, which take a few columns at a time in a large data set
_EPISODES_AT_ONCE = 32
_INDEX_COLUMNS = ("frame_index", "episode_index", "index", "task_index")
# We add these columns to LeRobot's table of episodes. They are typed here, as they may be null throughout.
_OUR_COLUMNS = {
    "success": pa.bool_(),
    "findings": pa.list_(pa.string()),
    "keep_ranges": pa.list_(pa.list_(pa.int64())),
    "episode_id": pa.string(),
    "skew": pa.float64(),
}


def assemble(out: Path, episodes: Sequence[tuple[Path, Staged]], side_file: layout.SideFile) -> None:
    """Make `out` a data set of `episodes`, each of which is a staged folder with its summary.

    This can be called again, after a kill or with more episodes.
    """
    (out / layout.INFO).unlink(missing_ok=True)
    summaries = [summary for _, summary in episodes]
    tasks = list(dict.fromkeys(summary.task for summary in summaries))
    task_indices = {task: index for index, task in enumerate(tasks)}
    columns = _all_columns(summaries)

    fps = side_file.embodiment.fps
    data_files, episode_rows, histograms = _write_frames(out, episodes, columns, task_indices, fps)
    for stale in set(out.glob("data/*/*")) - set(data_files):  # LeRobot reads every file that it finds there
        stale.unlink()

    _write_table(out / layout.EPISODES.format(**_file_indices(0)), _episode_table(episode_rows, summaries))
    task_table = pd.DataFrame({"task_index": task_indices.values()}, index=pd.Index(tasks, name="task"))
    _write_table(out / layout.TASKS, pa.Table.from_pandas(task_table))
    write_json(out / layout.STATS, _statistics(data_files, columns, histograms, summaries))
    write_json(out / layout.SIDE_FILE, side_file)
    for leftover in list(out.glob("meta/**/.*.partial")):  # from an attempt that was killed
        leftover.unlink()
    write_json(out / layout.INFO, _info(side_file, columns, summaries, len(tasks)))


def _write_frames(
    out: Path,
    episodes: Sequence[tuple[Path, Staged]],
    columns: Columns,
    task_indices: dict[str, int],
    fps: float,
) -> tuple[list[Path], list[dict[str, Any]], dict[str, np.ndarray]]:
    """Write the data files and move the videos into place, in a single sweep over the episodes.

    Returns the data files, each episode's row of meta/episodes, and each camera's summed histogram.
    """
    summaries = [summary for _, summary in episodes]
    data_files: list[Path] = []
    episode_rows = []
    histograms = {camera: np.zeros((3, 256), np.int64) for camera in summaries[0].cameras}
    pending_tables = []
    pending_bytes = 0
    first_frame = 0
    for index, (episode, arrays) in enumerate(zip(summaries, _collect(out, episodes), strict=True)):
        for camera in histograms:
            histograms[camera] += arrays[IMAGES + camera]
        row = _episode_row(episode, index, first_frame, len(data_files))
        episode_rows.append(row | _video_columns(episode, index, fps))
        pending_tables.append(
            _frame_table(arrays, columns, index, first_frame, task_indices[episode.task], fps)
        )
        pending_bytes += pending_tables[-1].nbytes
        first_frame += episode.length
        if pending_bytes >= _BYTES_PER_FILE or index == len(episodes) - 1:
            path = out / layout.DATA.format(**_file_indices(len(data_files)))
            _write_table(path, pa.concat_tables(pending_tables))
            data_files.append(path)
            pending_tables = []
            pending_bytes = 0
    return data_files, episode_rows, histograms


def _collect(out: Path, episodes: Sequence[tuple[Path, Staged]]) -> Iterator[dict[str, np.ndarray]]:
    """Move each episode's videos into the data set, and yield its arrays."""

    def collect_episode(index: int) -> dict[str, np.ndarray]:
        folder, episode = episodes[index]
        for camera in episode.cameras:
            video = folder / f"{camera}.mp4"
            if video.exists():  # or else an earlier assembly has moved it
                move(video, out / layout.VIDEO.format(video_key=IMAGES + camera, **_file_indices(index)))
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


def _file_indices(file_number: int, prefix: str = "") -> dict[str, int]:
    """Return the `chunk_index` and the `file_index` by which LeRobot locates the nth file of a kind."""
    chunk, file = divmod(file_number, layout.FILES_PER_CHUNK)
    return {f"{prefix}chunk_index": chunk, f"{prefix}file_index": file}


def _write_table(path: Path, table: pa.Table) -> None:
    with replacing(path) as scratch:
        pq.write_table(table, scratch, row_group_size=_ROWS_PER_GROUP)


def _frame_table(
    arrays: dict[str, np.ndarray],
    columns: Columns,
    episode_index: int,
    first_frame: int,
    task_index: int,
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
    table["task_index"] = np.full_like(steps, task_index)
    return pa.table(table)


def _statistics(
    data_files: Sequence[Path],
    columns: Columns,
    histograms: dict[str, np.ndarray],
    episodes: Sequence[Staged],
) -> dict[str, Any]:
    """Return the contents of meta/stats.json."""
    frames = sum(episode.length for episode in episodes)
    by_feature = {}
    for key, (_, width) in columns.items():
        by_feature[key] = statistics.of_numbers(_column_blocks(data_files, key, width, frames))
    for camera, histogram in histograms.items():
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


def _episode_row(episode: Staged, index: int, first_frame: int, data_file: int) -> dict[str, Any]:
    return {
        "episode_index": index,
        "tasks": [episode.task],
        "length": episode.length,
        "dataset_from_index": first_frame,
        "dataset_to_index": first_frame + episode.length,
        **_file_indices(data_file, "data/"),
        **_file_indices(0, "meta/episodes/"),
        "source": episode.source,
    }


def _video_columns(episode: Staged, index: int, fps: float) -> dict[str, Any]:
    """Return the columns of meta/episodes that locate an episode's videos, each of which is a whole file."""
    row: dict[str, Any] = {}
    for camera in episode.cameras:
        prefix = f"videos/{IMAGES}{camera}/"
        row |= _file_indices(index, prefix)
        row[f"{prefix}from_timestamp"] = 0.0
        row[f"{prefix}to_timestamp"] = episode.length / fps
    return row


def _episode_table(rows: list[dict[str, Any]], episodes: Sequence[Staged]) -> pa.Table:
    """Return the table meta/episodes: `rows` with our own columns, in which duplicates are marked."""
    our_values = {name: [getattr(episode, name) for episode in episodes] for name in _OUR_COLUMNS}
    digests = set()
    for index, episode in enumerate(episodes):
        if episode.digest in digests:
            our_values["findings"][index] = sorted([*episode.findings, "duplicate"], key=FINDINGS.index)
        digests.add(episode.digest)
    table = pa.Table.from_pylist(rows)
    for name, arrow_type in _OUR_COLUMNS.items():
        table = table.append_column(name, pa.array(our_values[name], arrow_type))
    origins = [episode.generated.model_dump() if episode.generated else None for episode in episodes]
    if any(origins):
        table = table.append_column(layout.GENERATED, pa.array(origins))
    return table


def _column_names(parts: Parts) -> list[str]:
    """Name each column of a vector: as the source did if the card picks it by name, or else PART_NUMBER."""
    names: list[str] = []
    for part in parts:
        if isinstance(part, CardPart) and part.names:
            names += part.names
        else:
            names += [f"{part.name}_{number}" for number in range(part.size)]
    return names


def _info(
    side_file: layout.SideFile, columns: Columns, episodes: Sequence[Staged], task_count: int
) -> dict[str, Any]:
    """Return the contents of meta/info.json."""
    embodiment = side_file.embodiment
    cameras = episodes[0].cameras
    description = side_file.card or embodiment
    names = {ACTION: _column_names(description.action), STATE: _column_names(description.state)}
    features: dict[str, dict[str, Any]] = {
        key: {"dtype": dtype, "shape": [width], "names": names.get(key)}
        for key, (dtype, width) in columns.items()
    }
    for name, camera in cameras.items():
        features[IMAGES + name] = {
            "dtype": "video",
            "shape": [camera.info["video.height"], camera.info["video.width"], 3],
            "names": ["height", "width", "channels"],
            "info": camera.info,
        }
    features["timestamp"] = {"dtype": "float32", "shape": [1], "names": None}
    features |= {key: {"dtype": "int64", "shape": [1], "names": None} for key in _INDEX_COLUMNS}
    return {
        "codebase_version": "v3.0",
        "robot_type": embodiment.robot,
        "fps": int(embodiment.fps) if embodiment.fps.is_integer() else embodiment.fps,
        "total_episodes": len(episodes),
        "total_frames": sum(episode.length for episode in episodes),
        "total_tasks": task_count,
        "chunks_size": layout.FILES_PER_CHUNK,
        "splits": {"train": f"0:{len(episodes)}"},
        "data_path": layout.DATA,
        "video_path": layout.VIDEO if cameras else None,
        "features": features,
    }
