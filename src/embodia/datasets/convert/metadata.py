"""This module makes the metadata of a data set that is being assembled: meta/episodes and meta/info.json."""

from collections.abc import Collection, Sequence
from typing import Any

import pyarrow as pa

from embodia.datasets import language_column, layout
from embodia.datasets.checksums import TRIMMED_FROM
from embodia.datasets.convert import names
from embodia.datasets.convert.staging import Staged
from embodia.datasets.copies import COPY_OF
from embodia.datasets.episode import IMAGES
from embodia.datasets.findings import FINDINGS
from embodia.datasets.origin import SCENE

Columns = dict[str, tuple[str, int]]  # each numeric feature's dtype and width

_INDEX_COLUMNS = ("frame_index", "episode_index", "index", "task_index")
# We add these columns to LeRobot's table of episodes. They are typed here, as they may be null throughout.
_OUR_COLUMNS = {
    "success": pa.bool_(),
    "findings": pa.list_(pa.string()),
    "keep_ranges": pa.list_(pa.list_(pa.int64())),
    "episode_id": pa.string(),
    "skew": pa.float64(),
}


def episode_row(episode: Staged, index: int, first_frame: int, data_file: int, fps: float) -> dict[str, Any]:
    """Return LeRobot's columns of an episode's row of meta/episodes, with the episode's source."""
    return {
        "episode_index": index,
        "tasks": episode.tasks,
        "length": episode.length,
        "dataset_from_index": first_frame,
        "dataset_to_index": first_frame + episode.length,
        **layout.file_indices(data_file, "data/"),
        **layout.file_indices(0, "meta/episodes/"),
        "source": episode.source,
        **_video_columns(episode, index, fps),
    }


def _video_columns(episode: Staged, index: int, fps: float) -> dict[str, Any]:
    """Return the columns of meta/episodes that locate an episode's videos, each of which is a whole file."""
    row: dict[str, Any] = {}
    for camera in episode.cameras:
        prefix = f"videos/{IMAGES}{camera}/"
        row |= layout.file_indices(index, prefix)
        row[f"{prefix}from_timestamp"] = 0.0
        row[f"{prefix}to_timestamp"] = episode.length / fps
    return row


def episode_table(
    rows: list[dict[str, Any]], episodes: Sequence[Staged], in_other_units: Collection[int]
) -> pa.Table:
    """Return the table meta/episodes: `rows` with our own columns, and the findings that compare episodes."""
    our_values = {name: [getattr(episode, name) for episode in episodes] for name in _OUR_COLUMNS}
    digests = set()
    for index, episode in enumerate(episodes):
        compared = {"duplicate": episode.digest in digests, "other_units": index in in_other_units}
        found = [name for name, applies in compared.items() if applies]
        if found:
            our_values["findings"][index] = sorted({*episode.findings, *found}, key=FINDINGS.index)
        digests.add(episode.digest)
    table = pa.Table.from_pylist(rows)
    for name, arrow_type in _OUR_COLUMNS.items():
        table = table.append_column(name, pa.array(our_values[name], arrow_type))
    origins = [episode.generated.model_dump() if episode.generated else None for episode in episodes]
    if any(origins):
        table = table.append_column(layout.GENERATED, pa.array(origins))
    originals = [episode.copy_of.model_dump() if episode.copy_of else None for episode in episodes]
    if any(originals):
        table = table.append_column(COPY_OF, pa.array(originals))
    untrimmed = [episode.trimmed_from for episode in episodes]
    if any(checksum is not None for checksum in untrimmed):
        table = table.append_column(TRIMMED_FROM, pa.array(untrimmed, pa.int64()))
    scenes = [episode.scene for episode in episodes]
    if any(scenes):
        table = table.append_column(SCENE, pa.array(scenes, pa.string()))
    if any(episode.subtasks for episode in episodes):
        labelled = [[subtask.model_dump() for subtask in episode.subtasks] for episode in episodes]
        table = table.append_column(language_column.LABELLED, pa.array(labelled))
    return table


def info(
    side_file: layout.SideFile, columns: Columns, episodes: Sequence[Staged], task_count: int
) -> dict[str, Any]:
    """Return the contents of meta/info.json."""
    embodiment = side_file.embodiment
    cameras = episodes[0].cameras
    column_names = names.of_features(side_file.card or embodiment, episodes)
    features: dict[str, dict[str, Any]] = {
        key: {"dtype": dtype, "shape": [width], "names": column_names.get(key)}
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
    if any(episode.subtasks for episode in episodes):
        features[language_column.LANGUAGE] = language_column.FEATURE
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
