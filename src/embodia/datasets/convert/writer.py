"""The serial half of writing a data set: staged episodes get their numbers, tables and metadata."""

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
from embodia.datasets.convert import staging, statistics
from embodia.datasets.convert.staging import Staged
from embodia.datasets.episode import ACTION, IMAGES, STATE
from embodia.datasets.findings import FINDINGS
from embodia.platform.storage.blocks import open_seekable
from embodia.platform.storage.files import each, move, replacing, write_json

Columns = dict[str, tuple[str, int]]  # type and width

_BYTES_PER_FILE = 100 << 20
_VALUES_AT_ONCE = 1 << 26  # for statistics, which take a few columns at a time in a large data set
_EPISODES_AT_ONCE = 32
_INDEX_COLUMNS = ("frame_index", "episode_index", "index", "task_index")
_OUR_COLUMNS = {  # typed here, as they may be null in every episode
    "success": pa.bool_(),
    "findings": pa.list_(pa.string()),
    "keep_ranges": pa.list_(pa.list_(pa.int64())),
    "episode_id": pa.string(),
    "skew": pa.float64(),
}


def assemble(out: Path, episodes: Sequence[tuple[Path, Staged]], side_file: layout.SideFile) -> None:
    """Makes `out` a LeRobot v3 data set. It can be called again, after a kill or with more episodes."""
    (out / layout.INFO).unlink(missing_ok=True)
    fps, summaries = side_file.embodiment.fps, [episode for _, episode in episodes]
    tasks = {task: number for number, task in enumerate(dict.fromkeys(e.task for e in summaries))}
    columns = _all_columns(summaries)
    histograms = {IMAGES + name: np.zeros((3, 256), np.int64) for name in summaries[0].cameras}
    rows: list[dict[str, Any]] = []
    files: list[Path] = []
    tables: list[pa.Table] = []
    frames = pending = 0
    for number, (episode, arrays) in enumerate(zip(summaries, _collect(out, episodes), strict=True)):
        for key in histograms:
            histograms[key] += arrays[key]
        tables.append(_frame_table(arrays, columns, number, frames, tasks[episode.task], fps))
        rows.append(_episode_row(episode, number, frames, len(files)) | _video_columns(episode, number, fps))
        frames, pending = frames + episode.length, pending + tables[-1].nbytes
        if pending >= _BYTES_PER_FILE or number == len(episodes) - 1:
            files.append(out / layout.DATA.format(**_place(len(files))))
            _write_table(files[-1], pa.concat_tables(tables))
            tables, pending = [], 0
    for stale in set(out.glob("data/*/*")) - set(files):  # LeRobot reads every file that it finds there
        stale.unlink()

    _write_table(out / layout.EPISODES.format(**_place(0)), _episode_table(rows, summaries))
    task_table = pd.DataFrame({"task_index": tasks.values()}, index=pd.Index(list(tasks), name="task"))
    _write_table(out / layout.TASKS, pa.Table.from_pandas(task_table))
    stats = {key: statistics.of_numbers(_blocks(files, key, columns[key][1], frames)) for key in columns}
    for name in summaries[0].cameras:
        sampled = sum(episode.cameras[name].sampled for episode in summaries)
        stats[IMAGES + name] = statistics.of_pictures(histograms[IMAGES + name], sampled)
    write_json(out / layout.STATS, stats)
    write_json(out / layout.SIDE_FILE, side_file)
    for leftover in [*out.glob("meta/**/.*.partial")]:  # of an attempt that was killed
        leftover.unlink()
    write_json(out / layout.INFO, _info(side_file, columns, summaries, len(tasks)))


def _collect(out: Path, episodes: Sequence[tuple[Path, Staged]]) -> Iterator[dict[str, np.ndarray]]:
    """Moves each episode's videos into the data set, and yields its arrays."""

    def collect(number: int) -> dict[str, np.ndarray]:
        folder, episode = episodes[number]
        for name in episode.cameras:
            if (video := folder / f"{name}.mp4").exists():
                move(video, out / layout.VIDEO.format(video_key=IMAGES + name, **_place(number)))
        return load((folder / staging.ARRAYS).read_bytes())

    for numbers in batched(range(len(episodes)), _EPISODES_AT_ONCE):
        yield from each(collect, numbers, out)


def _all_columns(episodes: Sequence[Staged]) -> Columns:
    """A column that some episodes lack, or hold less of, is as wide as the widest, with NaN in the gaps."""
    seen = defaultdict(list)
    for episode in episodes:
        for key, kind in episode.columns.items():
            seen[key].append(kind)
    return {
        key: kinds[0]
        if len(kinds) == len(episodes) and len(set(kinds)) == 1
        else ("float64", max(width for _, width in kinds))
        for key, kinds in seen.items()
    }


def _place(file_number: int, prefix: str = "") -> dict[str, int]:
    chunk, file = divmod(file_number, layout.FILES_PER_CHUNK)
    return {f"{prefix}chunk_index": chunk, f"{prefix}file_index": file}


def _write_table(path: Path, table: pa.Table) -> None:
    with replacing(path) as scratch:
        pq.write_table(table, scratch, row_group_size=1 << 16)


def _frame_table(
    arrays: dict[str, np.ndarray], columns: Columns, episode: int, first: int, task: int, fps: float
) -> pa.Table:
    steps = np.arange(len(arrays[ACTION]))
    table = {}
    for key, (kind, width) in columns.items():
        values = arrays.get(key, np.empty((len(steps), 0))).astype(kind, copy=False)
        if values.shape[1] < width:
            values = np.pad(values, [(0, 0), (0, width - values.shape[1])], constant_values=np.nan)
        # LeRobot stores a vector of one value as a scalar.
        table[key] = values[:, 0] if width == 1 else pa.FixedSizeListArray.from_arrays(values.ravel(), width)
    indexes = (steps, np.full_like(steps, episode), first + steps, np.full_like(steps, task))
    return pa.table(
        table
        | {"timestamp": (steps / fps).astype(np.float32)}
        | dict(zip(_INDEX_COLUMNS, indexes, strict=True))
    )


def _blocks(files: Sequence[Path], key: str, width: int, frames: int) -> Iterator[np.ndarray]:
    def read(file: Path) -> np.ndarray:
        with open_seekable(file) as stream, pq.ParquetFile(stream) as table:
            column = table.read([key], use_threads=False).column(key).combine_chunks()
        return (column.flatten() if width > 1 else column).to_numpy(zero_copy_only=False).reshape(-1, width)

    step = max(1, _VALUES_AT_ONCE // frames)
    for start in range(0, width, step):
        yield np.concatenate([read(file)[:, start : start + step].copy() for file in files])


def _episode_row(episode: Staged, number: int, first: int, data_file: int) -> dict[str, Any]:
    return {
        "episode_index": number,
        "tasks": [episode.task],
        "length": episode.length,
        "dataset_from_index": first,
        "dataset_to_index": first + episode.length,
        **_place(data_file, "data/"),
        **_place(0, "meta/episodes/"),
        "source": episode.source,
    }


def _episode_table(rows: list[dict[str, Any]], episodes: Sequence[Staged]) -> pa.Table:
    ours = {name: [getattr(episode, name) for episode in episodes] for name in _OUR_COLUMNS}
    first_of_its_kind: dict[str, int] = {}
    for number, episode in enumerate(episodes):
        if first_of_its_kind.setdefault(episode.digest, number) != number:
            ours["findings"][number] = sorted([*episode.findings, "duplicate"], key=FINDINGS.index)
    table = pa.Table.from_pylist(rows)
    for name, kind in _OUR_COLUMNS.items():
        table = table.append_column(name, pa.array(ours[name], kind))
    if any(origins := [episode.generated and episode.generated.model_dump() for episode in episodes]):
        table = table.append_column(layout.GENERATED, pa.array(origins))
    return table


def _video_columns(episode: Staged, number: int, fps: float) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for name in episode.cameras:
        key = IMAGES + name
        row |= _place(number, f"videos/{key}/")
        row |= {f"videos/{key}/from_timestamp": 0.0, f"videos/{key}/to_timestamp": episode.length / fps}
    return row


def _column_names(side_file: layout.SideFile) -> dict[str, list[str]]:
    described = side_file.card or side_file.embodiment
    return {
        key: [n for p in parts for n in getattr(p, "names", ()) or (f"{p.name}_{i}" for i in range(p.size))]
        for key, parts in {ACTION: described.action, STATE: described.state}.items()
    }


def _info(
    side_file: layout.SideFile, columns: Columns, episodes: Sequence[Staged], tasks: int
) -> dict[str, Any]:
    embodiment, names, cameras = side_file.embodiment, _column_names(side_file), episodes[0].cameras
    features: dict[str, dict[str, Any]] = {
        key: {"dtype": kind, "shape": [width], "names": names.get(key)}
        for key, (kind, width) in columns.items()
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
        "total_tasks": tasks,
        "chunks_size": layout.FILES_PER_CHUNK,
        "splits": {"train": f"0:{len(episodes)}"},
        "data_path": layout.DATA,
        "video_path": layout.VIDEO if cameras else None,
        "features": features,
    }
