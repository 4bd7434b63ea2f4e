"""This module reads LeRobot data sets, v2.0 to v3.0."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from embodia.datasets import layout
from embodia.datasets.card import Card
from embodia.datasets.episode import BadEpisode
from embodia.datasets.pictures import Stills
from embodia.datasets.readers import Entry, Reader, arrow, droid_labels, lerobot_card, lerobot_tables
from embodia.datasets.readers.lerobot_checks import disagreements
from embodia.datasets.readers.lerobot_meta import Metadata
from embodia.datasets.recording import TASK, Recording
from embodia.platform.storage import Source
from embodia.platform.storage.source import beside

_BOOKKEEPING_COLUMNS = ("frame_index", "episode_index", "index", "task_index")
_TIMESTAMP_TOLERANCE = 1e-3  # seconds
# These go from an episode's metadata into its entry's key. The key is hashed, so their order must stay.
_FIELDS_IN_KEY = ("length", "tasks", "success", "episode_id", "keep_ranges", "generated")


class LeRobotReader(Reader):
    """This reader takes one LeRobot data set, or several of one layout, as in NVIDIA's copy of DROID."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        roots = [name.removesuffix(layout.INFO) for name in source.called(layout.INFO)]
        self._datasets = [Metadata(source, root) for root in roots]
        self._tasks = [meta.tasks() for meta in self._datasets]

    @staticmethod
    def recognises(source: Source) -> bool:
        return bool(source.called(layout.INFO))

    def episodes(self) -> Iterator[Entry]:
        for dataset_index, meta in enumerate(self._datasets):
            tables = [name for name in self.source.ending(".parquet") if name.startswith(f"{meta.root}data/")]
            next_table = dict(pairwise(tables)) if meta.shares_files else {}
            for row in meta.episodes():
                data_file = meta.data_file(row)
                videos = {camera: meta.video(row, camera) for camera in meta.keys("video")}
                key = {
                    "set": dataset_index,
                    "episode": int(row["episode_index"]),
                    "videos": videos,
                    "following": next_table.get(data_file),
                    **{name: row.get(name) for name in _FIELDS_IN_KEY},
                }
                video_files = [file for file, _, _ in videos.values()]
                yield Entry((data_file, *video_files), f"episode {key['episode']}", key)

    @contextmanager
    def open(self, entry: Entry) -> Iterator[Recording]:
        key = entry.key
        meta = self._datasets[key["set"]]
        first_fps = self._datasets[0].fps
        if meta.fps != first_fps:
            raise BadEpisode(f"its data set runs at {meta.fps:g} Hz, and the first at {first_fps:g} Hz.")
        recording = Recording(fps=meta.fps, keep_ranges=key["keep_ranges"])
        recording.episode_id = None if key["episode_id"] is None else str(key["episode_id"])
        recording.generated = layout.parse_generated(key["generated"])

        data_file, table = self._find_rows(entry)
        if data_file != entry.file:
            recording.notes.append("Its rows are in the file after the one that the metadata names.")
        arrow.add_columns(recording, table)
        self._add_task(recording, key)
        _drop_bookkeeping(recording, meta.fps)
        _label_columns(recording, meta)

        for camera in meta.keys("image"):
            read_images = partial(lerobot_tables.read_images, meta, data_file, camera, key["episode"])
            recording.pictures[camera] = Stills(len(table), read_images)
        _add_videos(recording, meta, key["videos"], len(table))
        recording.success = key["success"] if isinstance(key["success"], bool) else _droid_success(meta, key)
        yield recording

    def usual_card(self, first: Recording) -> Card | None:
        return lerobot_card.usual_card(self._datasets[0], first)

    def problems(self) -> list[str]:
        return [
            f"{meta.root}{layout.INFO}: {text}" for meta in self._datasets for text in disagreements(meta)
        ]

    def _find_rows(self, entry: Entry) -> tuple[str, pa.Table]:
        """Return the data file that really holds the episode, and the episode's rows in it."""
        key = entry.key
        read_rows = partial(
            lerobot_tables.read_rows,
            self.source,
            episode=key["episode"],
            shares_files=self._datasets[0].shares_files,
        )
        data_file = entry.file
        table = read_rows(data_file)
        if not len(table) and key["following"]:  # a known fault of LeRobot's converter
            data_file = key["following"]
            table = read_rows(data_file)
        if not len(table) or (key["length"] and len(table) != key["length"]):
            raise BadEpisode(f"it has {len(table)} rows, and the metadata says {key['length']}.")
        return data_file, table

    def _add_task(self, recording: Recording, key: dict[str, Any]) -> None:
        """Take the instruction from the rows' task index, or else from the episode's metadata."""
        task_column = recording.numbers.get("task_index", np.empty(0))
        task_indexes = dict.fromkeys(task_column.ravel().tolist())
        task_texts = self._tasks[key["set"]]
        texts = [task_texts.get(int(index)) for index in task_indexes] or key["tasks"] or [""]
        recording.texts[TASK] = texts[0] or ""
        if len(task_indexes) > 1:
            recording.notes.append("The task changes within the episode, and only the first is kept.")


def _drop_bookkeeping(recording: Recording, fps: float) -> None:
    """Drop the columns that our writer makes anew. Timestamps stay only if they say more than the rate."""
    for name in _BOOKKEEPING_COLUMNS:
        recording.numbers.pop(name, None)
    timestamps = recording.numbers.get("timestamp")
    if timestamps is None:
        return
    if np.allclose(timestamps[:, 0], np.arange(len(timestamps)) / fps, atol=_TIMESTAMP_TOLERANCE):
        del recording.numbers["timestamp"]


def _label_columns(recording: Recording, meta: Metadata) -> None:
    for stream, values in recording.numbers.items():
        names = meta.column_names(stream, values.shape[1])
        if names:
            recording.labels[stream] = names


def _add_videos(recording: Recording, meta: Metadata, videos: dict[str, Any], frame_count: int) -> None:
    """Add each camera's stretch of video. `videos` maps a camera to what `Metadata.video` returned."""
    for camera, (file, start, end) in videos.items():
        if meta.is_depth(camera):
            recording.unusable[camera] = "it is a depth video"
        elif not meta.source.exists(file):
            recording.unusable[camera] = f"its video is missing from {beside(file, '')}"
        elif start is None:
            recording.add_video(camera, meta.source, file)
        else:
            if end is None:
                end = start + frame_count / meta.fps
            half_frame = 0.5 / meta.fps  # the stored times are rounded, so cut between frames
            recording.add_video(camera, meta.source, file, start - half_frame, end - half_frame)


def _droid_success(meta: Metadata, key: dict[str, Any]) -> bool | None:
    """Tell whether a DROID episode succeeded, from its id or else from its data set's folder name."""
    success = droid_labels.succeeded(droid_labels.episode_id(str(key["episode_id"])))
    if success is None and lerobot_card.droid_card_name(meta):
        folder = meta.source.locate(meta.root).rstrip("/").split("/")[-1]
        return {"success": True, "failure": False}.get(folder)
    return success
