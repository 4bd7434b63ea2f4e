"""This module opens a LeRobot v3 data set where it lies, on a disk or in S3."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from embodia.datasets import layout
from embodia.datasets.card import Card
from embodia.datasets.edits import Edits
from embodia.datasets.episode import ACTION, IMAGES, STATE, BadEpisode
from embodia.datasets.video import decoding
from embodia.errors import InputError, suggestion
from embodia.platform.storage.blocks import open_seekable
from embodia.platform.storage.files import each, existing, hash_of_ends, inside, read_json, read_stored
from embodia.schema import stable_dump

_INDEX_COLUMNS = ("task_index", "episode_index")


class Dataset:
    """A data set holds all its episodes' numbers in memory, and decodes their pictures on demand.

    One that `ingest` made describes itself, and ignores `card`. Any other needs a card, whose sources name
    the data set's features. Opening reads the tables and no video. Episodes are numbered from 0.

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
        rows: All recorded frames, also those that edits leave out. `ACTION` is float32 [frames, action_dim],
            `STATE` is float32 [frames, state_dim], and "task_index" is int32 [frames]. If the embodiment
            has no state, state_dim is 0.
    """

    def __init__(
        self, root: str | Path, card: Card | None = None, name: str | None = None, edits: Edits | None = None
    ) -> None:
        self.root = existing(root, "a data set that `embodia ingest` made")
        self.name = name or self.root.name
        self._info = self._read_info()
        self._stamps: dict[Path, str] = {}
        if (self.root / layout.SIDE_FILE).exists():
            self.card = None
            self.embodiment = read_stored(self.root / layout.SIDE_FILE, layout.SideFile).embodiment
            self._video_keys = {camera.name: IMAGES + camera.name for camera in self.embodiment.cameras}
            self._numeric_keys = [ACTION, STATE] if self.embodiment.state else [ACTION]
        elif card is not None:
            self.card = card
            self.embodiment = card.embodiment
            self._video_keys = {camera.name: camera.source for camera in card.cameras}
            self._numeric_keys = list(dict.fromkeys(part.source for part in card.action + card.state))
            self._check_card(card)
        else:
            raise InputError(f"{self.root} does not say what its numbers mean. Describe them with --card.")
        with self._reading(self.root / "meta"):
            read = partial(_read_table, wanted=layout.is_needed_column)
            recorded = pa.concat_tables(each(read, episode_files(self.root), self.root))
            recorded = recorded.sort_by("episode_index").combine_chunks()
            self._recorded_lengths: np.ndarray = recorded["length"].to_numpy()
            self.tasks = layout.task_texts(read(self.root / layout.TASKS).to_pylist())
        self._apply(Edits.read(self.root) if edits is None else edits, recorded)
        self.rows = self._read_all_rows()

    def _apply(self, edits: Edits, recorded: pa.Table) -> None:
        """Set the attributes that edits change. `recorded` is the table of episodes as it is stored."""
        edits.check(self._recorded_lengths, self.root)
        self.edits = edits
        self.kept = np.setdiff1d(np.arange(len(recorded)), edits.having("dropped")).astype(np.int64)
        self.episodes = edits.applied_to(recorded)
        self.lengths: np.ndarray = self.episodes["length"].to_numpy()
        self._first_frames = edits.first_frames(len(recorded))
        self.first_rows = np.cumsum(self._recorded_lengths) - self._recorded_lengths + self._first_frames
        edited_tasks = dict.fromkeys(edit.task for edit in edits.episodes.values() if edit.task is not None)
        self.tasks |= dict(enumerate(edited_tasks, max(self.tasks, default=-1) + 1))

    def task_at(self, episode: int, frame: int = 0) -> str:
        """Return the instruction at a frame of an episode."""
        edited = self.edits.of(episode).task
        if edited is not None:
            return edited
        return self.tasks[int(self.rows["task_index"][self.first_rows[episode] + frame])]

    def episode_rows(self, key: str, episode: int) -> np.ndarray:
        """Return one episode's part of `rows[key]`. Do not write to it."""
        first = self.first_rows[episode]
        return self.rows[key][first : first + self.lengths[episode]]

    def kept_rows(self, key: str) -> np.ndarray:
        """Return `rows[key]` without the frames that edits leave out, as statistics must see it."""
        if self.lengths[self.kept].sum() == self._recorded_lengths.sum():
            return self.rows[key]
        return np.concatenate([self.episode_rows(key, episode) for episode in self.kept])

    @property
    def described(self) -> dict[str, Any] | None:
        """The card as JSON values, or None if the data set describes itself."""
        return stable_dump(self.card) if self.card else None

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the metadata and the card, which stays the same when the data set is moved."""
        return fingerprint(self.root, self.described)

    def picture_size(self, camera: str) -> tuple[int, int]:
        """Return the height and the width of a camera's pictures, in pixels."""
        shape = self._info["features"][self._video_keys[camera]]["shape"]
        channels_last = shape[2] == 3
        return (shape[0], shape[1]) if channels_last else (shape[1], shape[2])

    def decode(self, camera: str, episode: int, first: int, out: np.ndarray) -> None:
        """Fill `out`, uint8 [frames, height, width, 3], with an episode's RGB pictures from frame `first` on.

        All of those frames must lie inside the episode.
        """
        path, start = self._video(camera, episode)
        fps = self._info["fps"]
        decoding.decode(path, start + (self._first_frames[episode] + first) / fps, fps, out)

    def video_stamp(self, camera: str, episode: int) -> str:
        """Return a text that changes when the file with an episode's pictures is replaced or trimmed."""
        path, _ = self._video(camera, episode)
        if path not in self._stamps:
            with self._reading(path):
                stat = path.stat()
                self._stamps[path] = f"{stat.st_size} {stat.st_mtime} {hash_of_ends(path, stat.st_size)}"
        trim = self.edits.of(episode).trim
        return f"{self._stamps[path]} {trim}" if trim else self._stamps[path]

    def _video(self, camera: str, episode: int) -> tuple[Path, float]:
        """Return the file with an episode's pictures, and the second at which they start."""
        key = self._video_keys[camera]
        chunk, file, start = (
            self.episodes[f"videos/{key}/{column}"][episode].as_py()
            for column in ("chunk_index", "file_index", "from_timestamp")
        )
        return self._path("video_path", chunk, file, video_key=key), start

    def _path(self, template_key: str, chunk: int, file: int, **names: str) -> Path:
        """Return the path that a template in info.json gives, which must lie inside the data set."""
        with self._reading(self.root / layout.INFO):
            template = self._info[template_key]
            relative = layout.fill(template, chunk_index=int(chunk), file_index=int(file), **names)
        return inside(self.root, relative)

    def _read_all_rows(self) -> dict[str, np.ndarray]:
        """Read the action, the state and the task index of every frame, in the order of the episodes."""
        indices = self.episodes.select(["data/chunk_index", "data/file_index"]).to_pandas().drop_duplicates()
        files = [self._path("data_path", chunk, file) for chunk, file in indices.itertuples(index=False)]
        pieces = each(self._read_rows, files, self.root)
        rows = {key: np.concatenate([piece[key] for piece in pieces]) for key in pieces[0]}
        episode_of_frame = np.repeat(self.episodes["episode_index"].to_numpy(), self._recorded_lengths)
        if not np.array_equal(rows.pop("episode_index"), episode_of_frame):
            raise InputError(
                f"{self.root}: the tables disagree with meta/episodes. Run `embodia ingest` on it."
            )
        rows.setdefault(STATE, np.zeros((len(episode_of_frame), 0), np.float32))
        return rows

    def _read_rows(self, file: Path) -> dict[str, np.ndarray]:
        """Read the action, the state and the index columns of one data file."""
        wanted = {*self._numeric_keys, *_INDEX_COLUMNS}
        with self._reading(file):
            table = _read_table(file, lambda column: column in wanted)
            numbers = {key: _as_matrix(table[key]) for key in self._numeric_keys}
            vectors = self.card.columns(numbers) if self.card else numbers
        for key, values in vectors.items():
            if not np.isfinite(values).all():
                raise InputError(f"{file}: {key} has NaNs. `embodia ingest` sets such episodes aside.")
        return vectors | {key: table[key].to_numpy().astype(np.int32) for key in _INDEX_COLUMNS}

    def _read_info(self) -> dict[str, Any]:
        if not (self.root / layout.INFO).is_file():
            raise InputError(
                f"{self.root} is not a finished LeRobot data set: it has no {layout.INFO}. "
                "Make one from recordings with `embodia ingest`."
            )
        info = read_json(self.root / layout.INFO)
        version = info.get("codebase_version")
        if version != "v3.0":
            raise InputError(f"{self.root} is LeRobot {version}, not v3.0. Convert it with `embodia ingest`.")
        return info

    def _check_card(self, card: Card) -> None:
        """Refuse a card that does not fit this data set, or that only `ingest` can apply."""
        if _needs_conversion(card):
            raise InputError(
                f"The card changes pictures, shifts a stream or picks columns by name, so {self.root} cannot "
                "train where it lies. Convert it with `embodia ingest --card`."
            )
        features = self._info.get("features", {})
        for key in [*self._numeric_keys, *self._video_keys.values()]:
            if key not in features:
                hint = suggestion(key, features)
                raise InputError(f"{self.root} has no feature '{key}', which the card names. {hint}")
        for key in self._video_keys.values():
            if features[key]["dtype"] != "video":
                raise InputError(
                    f"{self.root} does not store {key} as video. Convert it with `embodia ingest`."
                )
        if not np.isclose(self._info["fps"], self.embodiment.fps, rtol=1e-3):
            rates = f"{self._info['fps']:g} Hz, and the card says {self.embodiment.fps:g}"
            raise InputError(f"{self.root} was recorded at {rates}. Mend the card's `fps`.")

    @contextmanager
    def _reading(self, path: Path) -> Iterator[None]:
        """Turn an error in the block into an `InputError` that names `path` as damaged."""
        try:
            yield
        except ConnectionError:
            raise  # the store is at fault, and not the data set
        except (OSError, KeyError, ValueError, pa.ArrowException, BadEpisode) as error:
            cause = str(error).partition("\n")[0]
            raise InputError(
                f"{path} is damaged or not LeRobot v3 ({cause}). Run `embodia inspect`."
            ) from error


def fingerprint(root: Path, card: dict[str, Any] | None = None) -> str:
    """Hash a data set's metadata and its card. The hash changes when they do, and not when it is moved."""
    digest = hashlib.sha256(json.dumps(card).encode())
    for file in [root / layout.INFO, *sorted(root.glob("meta/*.*"), key=str), *episode_files(root)]:
        digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


def episode_files(root: Path) -> list[Path]:
    """List the files that make up the table of episodes, in order."""
    return sorted((root / "meta/episodes").glob("*/*.parquet"), key=str)


def _needs_conversion(card: Card) -> bool:
    """Tell whether a card does more than pick cameras, and columns by their position."""
    treatments = [card.treatment(camera) for camera in card.cameras]
    if any(treatment.changes_pixels or treatment.shift for treatment in treatments):
        return True
    return any(part.shift or part.names for part in card.action + card.state)


def _read_table(file: Path, wanted: Callable[[str], bool]) -> pa.Table:
    """Read those columns of a Parquet file whose names `wanted` accepts."""
    with open_seekable(file) as stream, pq.ParquetFile(stream) as table:
        # Arrow's threads would call back into Python's file, and may still do so while Python exits.
        return table.read(list(filter(wanted, table.schema_arrow.names)), use_threads=False)


def _as_matrix(column: pa.ChunkedArray) -> np.ndarray:
    """Return a column of scalars or of lists as float32 [rows, width]."""
    values = pc.list_flatten(column, recursive=True) if pa.types.is_nested(column.type) else column
    return values.to_numpy().astype(np.float32, copy=False).reshape(len(column), -1)
