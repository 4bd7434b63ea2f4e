"""The serial half of writing a data set: staged episodes get their numbers, tables and metadata."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from safetensors.numpy import load_file

from embodia.datasets import layout, staging, statistics
from embodia.datasets.episode import ACTION, IMAGES, STATE
from embodia.datasets.staging import Staged
from embodia.embodiment import Embodiment, Parts
from embodia.platform.files import replacing, write_json

_ROWS_PER_FILE = 500_000
_INDEX_COLUMNS = ("frame_index", "episode_index", "index", "task_index")


def assemble(out: Path, episodes: Sequence[tuple[Path, Staged]], side_file: layout.SideFile) -> None:
    """Makes `out` a LeRobot v3 data set. After a kill, it can be called again."""
    fps = side_file.embodiment.fps
    tasks = {task: number for number, task in enumerate(dict.fromkeys(e.task for _, e in episodes))}
    vectors: dict[str, list[np.ndarray]] = defaultdict(list)
    rows: list[dict[str, Any]] = []
    tables: list[pa.Table] = []
    frames = file_number = file_start = 0
    for number, (folder, episode) in enumerate(episodes):
        columns = load_file(folder / staging.COLUMNS)
        for key, values in columns.items():
            vectors[key].append(values)
        tables.append(_frame_table(columns, number, frames, tasks[episode.task], fps))
        rows.append(
            _episode_row(episode, number, frames, file_number)
            | _place_videos(out, folder, episode, number, fps)
        )
        frames += episode.length
        if frames - file_start >= _ROWS_PER_FILE or number == len(episodes) - 1:
            _write_table(out / layout.DATA.format(**_place(file_number)), pa.concat_tables(tables))
            tables, file_number, file_start = [], file_number + 1, frames

    _write_table(out / layout.EPISODES.format(**_place(0)), pa.Table.from_pylist(rows))
    task_table = pd.DataFrame({"task_index": tasks.values()}, index=pd.Index(list(tasks), name="task"))
    _write_table(out / layout.TASKS, pa.Table.from_pandas(task_table))
    stats = {key: statistics.of_numbers(np.concatenate(values)) for key, values in vectors.items()}
    for name in episodes[0][1].cameras:
        histogram = sum(np.array(episode.cameras[name].histogram) for _, episode in episodes)
        stats[IMAGES + name] = statistics.of_pictures(np.asarray(histogram), frames)
    write_json(out / layout.STATS, stats)
    write_json(out / layout.SIDE_FILE, side_file)
    write_json(
        out / layout.INFO, _info(side_file.embodiment, episodes[0][1], len(episodes), frames, len(tasks))
    )


def _place(file_number: int, prefix: str = "") -> dict[str, int]:
    chunk, file = divmod(file_number, layout.FILES_PER_CHUNK)
    return {f"{prefix}chunk_index": chunk, f"{prefix}file_index": file}


def _write_table(path: Path, table: pa.Table) -> None:
    with replacing(path) as scratch:
        pq.write_table(table, scratch)


def _frame_table(columns: dict[str, np.ndarray], episode: int, first: int, task: int, fps: float) -> pa.Table:
    steps = np.arange(len(columns[ACTION]))
    table = {  # LeRobot stores a vector of one value as a scalar
        key: values[:, 0]
        if values.shape[1] == 1
        else pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
        for key, values in columns.items()
    }
    indexes = (steps, np.full_like(steps, episode), first + steps, np.full_like(steps, task))
    return pa.table(
        table
        | {"timestamp": (steps / fps).astype(np.float32)}
        | dict(zip(_INDEX_COLUMNS, indexes, strict=True))
    )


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
        "success": episode.success,
    }


def _place_videos(out: Path, folder: Path, episode: Staged, number: int, fps: float) -> dict[str, Any]:
    """Moves an episode's videos into the data set, and returns the columns that say where they are."""
    row: dict[str, Any] = {}
    for name in episode.cameras:
        key = IMAGES + name
        target = out / layout.VIDEO.format(video_key=key, **_place(number))
        if (folder / f"{name}.mp4").exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            (folder / f"{name}.mp4").replace(target)
        row |= _place(number, f"videos/{key}/")
        row |= {f"videos/{key}/from_timestamp": 0.0, f"videos/{key}/to_timestamp": episode.length / fps}
    return row


def _info(embodiment: Embodiment, first: Staged, episodes: int, frames: int, tasks: int) -> dict[str, Any]:
    def vector(parts: Parts) -> dict[str, Any]:
        names = [f"{part.name}_{i}" for part in parts for i in range(part.size)]
        return {"dtype": "float32", "shape": [len(names)], "names": names}

    features = {ACTION: vector(embodiment.action)}
    if embodiment.state:
        features[STATE] = vector(embodiment.state)
    for name, camera in first.cameras.items():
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
        "total_episodes": episodes,
        "total_frames": frames,
        "total_tasks": tasks,
        "chunks_size": layout.FILES_PER_CHUNK,
        "splits": {"train": f"0:{episodes}"},
        "data_path": layout.DATA,
        "video_path": layout.VIDEO if first.cameras else None,
        "features": features,
    }
