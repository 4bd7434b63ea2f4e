"""This module reads LeRobot data sets, v2.0 to v3.0."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise, zip_longest
from typing import Any

import numpy as np
import pyarrow as pa

from embodia.datasets import copies, layout, limits
from embodia.datasets.card import Card
from embodia.datasets.checksums import TRIMMED_FROM
from embodia.datasets.edits import Edit
from embodia.datasets.episode import ACTION, STATE, BadEpisode
from embodia.datasets.origin import SCENE
from embodia.datasets.pictures import Stills
from embodia.datasets.readers import (
    Entry,
    Reader,
    arrow,
    droid_labels,
    lerobot_card,
    lerobot_edits,
    lerobot_features,
    lerobot_subtasks,
    lerobot_tables,
    lerobot_videos,
)
from embodia.datasets.readers.lerobot_checks import disagreements
from embodia.datasets.readers.lerobot_meta import Metadata
from embodia.datasets.readers.lerobot_videos import Neighbours
from embodia.datasets.recording import DEPTH, TASK, Recording
from embodia.platform.storage import Source

_BOOKKEEPING_COLUMNS = ("frame_index", "episode_index", "index", "task_index")
# These go from an episode's metadata into its entry's key. The key is hashed, so their order must stay.
_FIELDS_IN_KEY = ("length", "tasks", "success", "episode_id", "keep_ranges", "generated")
_OUTCOME_FOLDERS = {"success": True, "failure": False}
_SKIP = 1.5  # frames. Rows that are further apart have lost one between them


@dataclass(frozen=True)
class _Context:
    """A context holds what the metadata says about one episode, and what stays out of its entry's key."""

    neighbours: dict[str, Neighbours]  # by camera
    listings: int  # how often the episode's number is listed
    subtask_lists: dict[str, Any]  # in the key, they would have stored episodes converted again


class LeRobotReader(Reader):
    """This reader takes one LeRobot data set, or several of one layout, as in NVIDIA's copy of DROID."""

    finds_its_files = True

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        roots = [name.removesuffix(layout.INFO) for name in source.search(layout.INFO)]
        self._datasets = [Metadata(source, root) for root in roots]
        if any(meta.shares_files for meta in self._datasets):
            source.expect_partial_reads()
        self._tasks = [meta.tasks() for meta in self._datasets]
        self._depth_keys = [lerobot_features.depth_keys(meta) for meta in self._datasets]

    @staticmethod
    def recognises(source: Source) -> bool:
        return bool(source.called(layout.INFO))

    def episodes(self) -> Iterator[Entry]:
        return chain.from_iterable(map(self._entries, range(len(self._datasets))))

    def episodes_for_limit(self) -> Iterator[Entry]:
        """Take successes and failures in turns, if they are data sets of their own."""
        outcomes = [_outcome_of_folder(meta) for meta in self._datasets]
        if None in outcomes:
            return self.episodes()
        successes_first = sorted(range(len(outcomes)), key=lambda index: not outcomes[index])
        turns = zip_longest(*map(self._entries, successes_first))
        return filter(None, chain.from_iterable(turns))

    def _entries(self, dataset_index: int) -> Iterator[Entry]:
        """Yield the episodes of one data set, without those that its edits drop."""
        meta = self._datasets[dataset_index]
        next_table = dict(pairwise(meta.data_files())) if meta.shares_files else {}
        neighbours = {camera: lerobot_videos.neighbours(meta, camera) for camera in meta.keys("video")}
        edits = lerobot_edits.read(meta)
        listings = Counter(int(row["episode_index"]) for row in meta.episodes)
        rows = {int(row["episode_index"]): row for row in meta.episodes}
        for episode, row in rows.items():
            edit = edits.get(episode, Edit())
            if edit.dropped:
                continue
            data_file = meta.data_file(row)
            videos = {camera: meta.video(row, camera) for camera in neighbours}
            key = {
                "set": dataset_index,
                "episode": episode,
                "videos": videos,
                "following": next_table.get(data_file),  # only keeps the hash that stored ledgers hold
                **{name: row.get(name) for name in _FIELDS_IN_KEY},
            }
            if row.get(TRIMMED_FROM) is not None:
                key[TRIMMED_FROM] = int(row[TRIMMED_FROM])
            if row.get(SCENE):
                key[SCENE] = str(row[SCENE])
            if copies.parse(row.get(copies.COPY_OF)):
                key[copies.COPY_OF] = row[copies.COPY_OF]
            changes = edit.model_dump(exclude_defaults=True, exclude={"held_out"})
            if changes:
                key["edit"] = changes
            around = {camera: found.get(episode, Neighbours()) for camera, found in neighbours.items()}
            files = (data_file, *(file for file, _, _ in videos.values()))
            lists = {name: row[name] for name in lerobot_subtasks.EPISODE_COLUMNS if name in row}
            yield Entry(files, f"episode {episode}", key, context=_Context(around, listings[episode], lists))

    @contextmanager
    def open(self, entry: Entry) -> Iterator[Recording]:
        key = entry.key
        meta = self._datasets[key["set"]]
        first_fps = self._datasets[0].fps
        if meta.fps != first_fps:
            raise BadEpisode(f"its data set runs at {meta.fps:g} Hz, and the first at {first_fps:g} Hz.")
        if entry.context.listings > 1:
            raise BadEpisode(f"the metadata lists {entry.context.listings} episodes of this number. Mend it.")
        rows = lerobot_tables.find_rows(meta, entry.file, key["episode"], key["length"])
        recording = recording_of(meta, rows.table)
        if rows.files != [entry.file]:
            recording.notes.append(
                "Its rows were found in another file than the one that the metadata names."
            )
        recording.keep_ranges = key["keep_ranges"]
        recording.episode_id = None if key["episode_id"] is None else str(key["episode_id"])
        recording.generated = layout.parse_generated(key["generated"])
        recording.trimmed_from = key.get(TRIMMED_FROM)
        recording.scene = key.get(SCENE)
        recording.copy_of = copies.parse(key.get(copies.COPY_OF))
        recording.success = outcome(meta, key)
        _add_tasks(recording, self._tasks[key["set"]], key["tasks"])
        lerobot_subtasks.add_to(recording, meta, rows, key["episode"], entry.context.subtask_lists)
        for name in _BOOKKEEPING_COLUMNS:  # our writer makes these anew
            recording.numbers.pop(name, None)
        self._add_pictures(recording, entry, rows)
        lerobot_edits.apply(recording, Edit(**key.get("edit", {})), len(rows.table))
        yield recording

    def usual_card(self, first: Recording) -> Card | None:
        return lerobot_card.usual_card(self._datasets[0], first)

    def fitted(self, card: Card) -> Card:
        return lerobot_card.fitted(self._datasets[0], card)

    def problems(self) -> list[str]:
        return [f"{meta.root}meta/: {text}" for meta in self._datasets for text in disagreements(meta)]

    def _add_pictures(self, recording: Recording, entry: Entry, rows: lerobot_tables.Rows) -> None:
        """Add each camera with one picture for each row, or else say why it is unusable."""
        key = entry.key
        meta = self._datasets[key["set"]]
        timestamps = _timestamps(recording, meta, len(rows.table))
        notes = []
        for camera in meta.keys("image") + meta.keys("video"):
            if camera in self._depth_keys[key["set"]]:
                recording.unusable[camera] = DEPTH
            elif camera in key["videos"]:
                try:
                    _check_declared_size(meta, camera)
                    recording.pictures[camera], note = lerobot_videos.find_pictures(
                        meta, key["videos"][camera], entry.context.neighbours[camera], timestamps
                    )
                    notes.append(note)
                except BadEpisode as error:  # this matters only if the card names the camera
                    recording.unusable[camera] = str(error).removesuffix(".")
            else:
                read_images = partial(lerobot_tables.read_images, meta, rows, camera, key["episode"])
                recording.pictures[camera] = Stills(len(rows.table), read_images)
        recording.notes += filter(None, dict.fromkeys(notes))
        if (np.diff(timestamps) > _SKIP / meta.fps).any():
            recording.notes.append(
                "Its timestamps skip frames. Unless the card has `time`, the gaps are closed."
            )


def _check_declared_size(meta: Metadata, camera: str) -> None:
    """Raise `BadEpisode` if a camera is declared with too large a picture, whatever the order of its axes."""
    shape = meta.shape(camera)
    if max(shape, default=0) > limits.LONGEST_SIDE:
        raise BadEpisode(
            f"{meta.root}{layout.INFO} declares it as {shape}, over the limit of {limits.LONGEST_SIDE} "
            "pixels a side. Mend its `shape`."
        )


def recording_of(meta: Metadata, table: pa.Table) -> Recording:
    """Return a recording with the numbers and the texts of an episode's rows, under their columns' names."""
    recording = Recording(fps=meta.fps)
    arrow.add_columns(recording, table)
    for stream, values in recording.numbers.items():
        names = lerobot_features.column_names(meta, stream, values.shape[1])
        if names:
            recording.labels[stream] = names
        elif stream in (ACTION, STATE) and lerobot_features.declares_column_names(meta, stream):
            note = f"The names of '{stream}' are not kept: there is not a distinct one for each column."
            recording.notes.append(note)
    read_elsewhere = {*meta.keys("image"), *meta.keys("video"), *_BOOKKEEPING_COLUMNS, "timestamp"}
    for key in meta.features:
        is_unread = key not in table.column_names and key not in read_elsewhere
        if is_unread and recording.admits(key, meta.declared_width(key)):
            recording.unusable[key] = "the table holds neither numbers nor plain text of that name"
    return recording


def outcome(meta: Metadata, row: dict[str, Any]) -> bool | None:
    """Tell whether an episode succeeded: by its row, or for DROID by its id or its data set's folder."""
    if isinstance(row.get("success"), bool):
        return row["success"]
    success = droid_labels.succeeded(droid_labels.episode_id(str(row.get("episode_id"))))
    if success is None and lerobot_card.droid_card_name(meta):
        return _outcome_of_folder(meta)
    return success


def _outcome_of_folder(meta: Metadata) -> bool | None:
    return _OUTCOME_FOLDERS.get(meta.source.locate(meta.root).rstrip("/").split("/")[-1])


def _timestamps(recording: Recording, meta: Metadata, length: int) -> np.ndarray:
    """Return each row's seconds since the episode's start. Without a usable column, the rate gives them."""
    stored = recording.numbers.get("timestamp")
    if stored is None or not np.isfinite(stored).all():
        return np.arange(length) / meta.fps
    return stored[:, 0].astype(float)


def _add_tasks(recording: Recording, texts: dict[int, str], listed: list[str] | str | None) -> None:
    """Take the instructions from the rows' task indexes, as LeRobot does, or else the first `listed`."""
    listed = [listed] if isinstance(listed, str) else listed or []
    fallback = listed[0] if listed else ""
    indexes = recording.numbers.get("task_index", np.empty((0, 1)))[:, 0]
    starts = np.flatnonzero(np.diff(indexes, prepend=np.nan) != 0).tolist()
    tasks = {row: texts.get(int(indexes[row]), fallback) for row in starts}
    if not texts.keys() >= set(indexes[starts].tolist()):
        recording.notes.append(
            "A row's task index is not in meta/tasks, so the episode's listed task is taken."
        )
    elif listed and not set(listed) >= set(tasks.values()):
        recording.notes.append(
            "Its rows name another task than meta/episodes lists. That of the rows is kept."
        )
    recording.texts[TASK] = tasks.pop(0, fallback) or ""
    recording.later_tasks = tasks
