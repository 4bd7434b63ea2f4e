"""This module opens a LeRobot data set where it lies, on a disk or in a bucket."""

from collections.abc import Iterator
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from embodia.datasets import layout, orientations, subtasks
from embodia.datasets.card import Card, CardPart
from embodia.datasets.edits import Edits
from embodia.datasets.episode import ACTION, CAPTION_SEPARATOR, IMAGES
from embodia.datasets.meta_files import declared_size, episode_files, fingerprint, read_table
from embodia.datasets.readers import lerobot_in_place, lerobot_subtasks
from embodia.datasets.rows import TASK_INDEX, RowReader, file_stamp, reading
from embodia.datasets.subtasks import Subtask, Subtasks
from embodia.datasets.video import decoding
from embodia.embodiment import columns
from embodia.errors import InputError
from embodia.platform.storage import mapped
from embodia.platform.storage.files import each, existing, inside, read_json, read_stored
from embodia.schema import stable_dump


class Dataset:
    """A data set maps its episodes' numbers into memory, and decodes their pictures on demand.

    One that `ingest` made describes itself, and ignores `card`. Any other is described by `card`, whose
    sources name its features, or else by the card that `ingest` would choose. Opening reads only meta/, and
    one row for that choice. Episodes are numbered from 0.

    The user's edits are applied: a trimmed episode starts at its first remaining frame, and a dropped one
    keeps its number and is missing from `kept`. Giving `edits` applies those in place of the stored ones.

    Attributes:
        root: The data set's folder.
        name: What messages and reports call it. By default, this is the folder's name.
        embodiment: What its pictures, states and actions mean.
        card: The card that describes it, or None if it describes itself.
        edits: The edits that are applied.
        kept: The numbers of the episodes that are not dropped, in order.
        episodes: The table meta/episodes without its statistics, with one row for each episode.
        lengths: Each episode's number of frames, [episodes].
        first_rows: The index in `rows` of each episode's first frame, [episodes].
        tasks: The instruction for each task index.
    """

    def __init__(
        self, root: str | Path, card: Card | None = None, name: str | None = None, edits: Edits | None = None
    ) -> None:
        self.root = existing(root, "a data set that `embodia ingest` made")
        self.name = name or self.root.name
        self._stamps: dict[Path, str] = {}
        self._picture_sizes: dict[str, tuple[int, int]] = {}
        recorded = self._open_ours() if (self.root / layout.SIDE_FILE).exists() else self._open_foreign(card)
        self._reader = RowReader(self.root, self.embodiment, self.card, self._labels)
        with reading(self.root / "meta"):
            self._declared_sizes = {
                camera: declared_size(self.root, camera, self.features[key])
                for camera, key in self._video_keys.items()
            }
            self._recorded_lengths: np.ndarray = recorded["length"].to_numpy()
            if not (self._recorded_lengths >= 0).all():
                raise ValueError("an episode's length is negative or missing")
        self._may_have_subtasks = lerobot_subtasks.may_have_any(self.features, recorded)
        self._apply(Edits.read(self.root) if edits is None else edits, recorded)
        pa.default_memory_pool().release_unused()

    def _open_ours(self) -> pa.Table:
        """Read the metadata of a data set that describes itself, and return its table of episodes."""
        self._info = self._read_info()
        self.card: Card | None = None
        self.embodiment = orientations.embodiment_of(
            read_stored(self.root / layout.SIDE_FILE, layout.SideFile)
        )
        self._video_keys = {camera.name: IMAGES + camera.name for camera in self.embodiment.cameras}
        with reading(self.root / "meta"):
            self._labels = {key: feature.get("names") or [] for key, feature in self.features.items()}
            self.tasks = layout.task_texts(read_table(self.root / layout.TASKS).to_pylist())
            recorded = pa.concat_tables(each(read_table, episode_files(self.root), self.root))
            return recorded.sort_by("episode_index").combine_chunks()

    def _open_foreign(self, card: Card | None) -> pa.Table:
        """Read the metadata of a data set that another program wrote, and return its table of episodes."""
        foreign = lerobot_in_place.describe(self.root, card)
        self._info = foreign.info
        self.card = foreign.card
        self.embodiment = foreign.card.embodiment
        self._video_keys = {camera.name: camera.source for camera in foreign.card.cameras}
        self._labels = foreign.labels
        self.tasks = foreign.tasks
        return foreign.episodes

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the rows, which a worker maps by itself."""
        return {name: value for name, value in vars(self).items() if name not in ("rows", "_records")}

    def _apply(self, edits: Edits, recorded: pa.Table) -> None:
        """Set the attributes that edits change. `recorded` is the table of episodes as it is stored."""
        edits.check(self._recorded_lengths, self.root)
        self.edits = edits
        self.kept = edits.kept(len(recorded))
        self.episodes = edits.applied_to(recorded)
        self.lengths: np.ndarray = self.episodes["length"].to_numpy()
        self._first_frames = edits.first_frames(len(recorded))
        self.first_rows = np.cumsum(self._recorded_lengths) - self._recorded_lengths + self._first_frames
        edited_tasks = dict.fromkeys(edit.task for edit in edits.episodes.values() if edit.task is not None)
        self.tasks |= dict(enumerate(edited_tasks, max(self.tasks, default=-1) + 1))

    def data_files(self) -> list[Path]:
        """List the files that hold the rows, in the order of the episodes."""
        if self.card:
            return [inside(self.root, name) for name in lerobot_in_place.data_files(self.root, self.card)]
        with reading(self.root / "meta"):
            chunks, numbers = (self.episodes[f"data/{name}_index"].to_numpy() for name in ("chunk", "file"))
        places = dict.fromkeys(zip(chunks, numbers, strict=True))
        return [self._path("data_path", chunk, number) for chunk, number in places]

    @cached_property
    def _records(self) -> np.ndarray:
        files = self.data_files()
        return self._reader.of_all(files, self.episodes["episode_index"].to_numpy(), self._recorded_lengths)

    @cached_property
    def rows(self) -> dict[str, np.ndarray]:
        """All recorded frames, also those that edits leave out. Do not write to them.

        `ACTION` is float32 [frames, action_dim], `STATE` is float32 [frames, state_dim], and "task_index" is
        int32 [frames]. If the embodiment has no state, state_dim is 0.
        """
        return _by_key(self._records)

    def check_rows(self) -> None:
        """Read the rows now, so that tables which are damaged or disagree are refused before work starts."""
        _ = self.rows

    def task_at(self, episode: int, frame: int = 0) -> str:
        """Return the instruction at a frame of an episode."""
        edited = self.edits.of(episode).task
        if edited is not None:
            return edited
        index = int(self.episode_rows(TASK_INDEX, episode, frame, frame + 1)[0])
        if index not in self.tasks:
            raise InputError(
                f"{self.root / layout.TASKS} lacks task {index}. Run `embodia ingest` on the data set."
            )
        return self.tasks[index]

    def goal(self, episode: int) -> str:
        """Return an episode's whole task. Where it has several tasks in a row, this joins them."""
        changes = np.flatnonzero(np.diff(self.episode_rows(TASK_INDEX, episode))) + 1
        tasks = [task for task, _ in groupby(self.task_at(episode, frame) for frame in [0, *changes])]
        if len(tasks) == 1:
            return tasks[0]
        return ", then ".join(task.partition(CAPTION_SEPARATOR)[0].rstrip(".") for task in tasks if task)

    def subtasks(self, episode: int) -> Subtasks:
        """Return an episode's subtasks, if it has any. The first call may read those of all episodes."""
        edit = self.edits.of(episode)
        if edit.subtasks is None and not edit.trim:
            return self._recorded_subtasks[episode]
        own = self._recorded_subtasks[episode] if edit.subtasks is None else edit.subtasks
        return subtasks.within(own, edit.frames(self._recorded_lengths[episode]))

    def subtask_at(self, episode: int, frame: int) -> Subtask | None:
        """Return the subtask that holds at a frame of an episode, if one does."""
        return subtasks.at(self.subtasks(episode), frame)

    @cached_property
    def _recorded_subtasks(self) -> list[Subtasks]:
        if not self._may_have_subtasks:
            return [()] * len(self.lengths)
        files = self.data_files()
        with reading(self.root):
            found = lerobot_subtasks.of_all(self.root, files)
        return [found.get(index, ()) for index in self.episodes["episode_index"].to_pylist()]

    def episode_rows(self, key: str, episode: int, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Return a copy of one episode's part of `rows[key]`, or of its frames from `start` to `stop`."""
        first = int(self.first_rows[episode])
        end = int(self.lengths[episode] if stop is None else stop)
        return np.ascontiguousarray(mapped.read(self._records, first + int(start), first + end)[key])

    def read_episode(self, episode: int) -> dict[str, np.ndarray]:
        """Return one episode's part of `rows`, by reading only the data file that holds it."""
        with reading(self.root / "meta"):
            index, chunk, number = (
                self.episodes[column][episode].as_py()
                for column in ("episode_index", "data/chunk_index", "data/file_index")
            )
        file = self._path("data_path", chunk, number)
        records = self._reader.of_episode(file, index, self._recorded_lengths[episode])
        first = self._first_frames[episode]
        return _by_key(records[first : first + self.lengths[episode]])

    def blocks(self, key: str) -> Iterator[np.ndarray]:
        """Yield all of `rows[key]` in contiguous pieces, each of which takes little memory."""
        return (np.ascontiguousarray(block[key]) for _, block in mapped.sweep(self._records))

    def kept_blocks(self, key: str) -> Iterator[np.ndarray]:
        """Yield what `blocks` does, without the frames that edits leave out, as statistics must see it."""
        starts = self.first_rows[self.kept]
        ends = starts + self.lengths[self.kept]
        edges = np.column_stack([starts, ends]).ravel()
        for start, block in mapped.sweep(self._records):
            # A row lies in a kept episode if an odd number of edges lie at or before it.
            is_kept = np.searchsorted(edges, start + np.arange(len(block)), side="right") % 2 == 1
            if is_kept.any():
                yield block[key][is_kept]

    def column_names(self, key: str) -> list[str]:
        """Return a name for each column of `rows[key]`, where `key` is `ACTION` or `STATE`.

        It is the name in info.json if there is one, and otherwise the part's name with a number.
        """
        names: list[str] = []
        description = self.card or self.embodiment
        for part, where in columns(description.action if key == ACTION else description.state):
            source, start = (part.source, part.start) if isinstance(part, CardPart) else (key, where.start)
            stored = getattr(part, "names", ()) or self._labels.get(source, [])[start : start + part.size]
            numbered = [f"{part.name}_{number}" for number in range(part.size)]
            names += stored if len(stored) == part.size else numbered
        return names

    @property
    def features(self) -> dict[str, Any]:
        """What meta/info.json says of each column and camera, by its name."""
        return self._info["features"]

    @property
    def described(self) -> dict[str, Any] | None:
        """The card as JSON values, or None if the data set describes itself."""
        return stable_dump(self.card) if self.card else None

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the metadata and the card, which stays the same when the data set is moved."""
        return fingerprint(self.root, self.described)

    def picture_size(self, camera: str) -> tuple[int, int]:
        """Return the height and the width at which a camera's first video is shown, in pixels."""
        if camera not in self._picture_sizes:
            path, _ = self.video(camera, 0)
            self._picture_sizes[camera] = decoding.shown_size(path, self._declared_sizes[camera])
        return self._picture_sizes[camera]

    def decode(self, camera: str, episode: int, first: int, out: np.ndarray) -> None:
        """Fill `out`, uint8 [frames, height, width, 3], with an episode's RGB pictures from frame `first` on.

        All of those frames must lie inside the episode.
        """
        path, start = self.video(camera, episode, first)
        decoding.decode(path, start, self._info["fps"], out)

    def video_stamp(self, camera: str, episode: int) -> str:
        """Return a text that changes when the file with an episode's pictures is replaced or trimmed."""
        path, _ = self.video(camera, episode)
        if path not in self._stamps:
            if not path.exists():
                raise decoding.DamagedVideo(f"{path} is missing. Ingest or copy the data set again.")
            self._stamps[path] = file_stamp(path)
        trim = self.edits.of(episode).trim
        return f"{self._stamps[path]} {trim}" if trim else self._stamps[path]

    def video(self, camera: str, episode: int, frame: int = 0) -> tuple[Path, float]:
        """Return the file with an episode's pictures, and the second in it at which `frame` lies."""
        key = self._video_keys[camera]
        chunk, file, start = (
            self.episodes[f"videos/{key}/{column}"][episode].as_py()
            for column in ("chunk_index", "file_index", "from_timestamp")
        )
        seconds = start + int(self._first_frames[episode] + frame) / self._info["fps"]
        return self._path("video_path", chunk, file, video_key=key), seconds

    def _path(self, template_key: str, chunk: int, file: int, **names: str) -> Path:
        """Return the path that a template in info.json gives, which must lie inside the data set."""
        with reading(self.root / layout.INFO):
            template = self._info[template_key]
            relative = layout.fill(template, chunk_index=int(chunk), file_index=int(file), **names)
        return inside(self.root, relative)

    def _read_info(self) -> dict[str, Any]:
        if not (self.root / layout.INFO).is_file():
            raise lerobot_in_place.unfinished_error(self.root)
        info = read_json(self.root / layout.INFO)
        version = info.get("codebase_version")
        if version != "v3.0":
            raise InputError(f"{self.root} is LeRobot {version}, not v3.0. Convert it with `embodia ingest`.")
        return info


def _by_key(records: np.ndarray) -> dict[str, np.ndarray]:
    return {key: records[key] for key in records.dtype.names or ()}
