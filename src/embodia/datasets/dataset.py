"""A LeRobot v3 data set, opened where it lies. Opening reads the tables and no video."""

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
from embodia.datasets.episode import ACTION, IMAGES, STATE, BadEpisode
from embodia.datasets.video import decoding
from embodia.errors import InputError, suggestion
from embodia.platform.storage.blocks import open_seekable
from embodia.platform.storage.files import each, existing, hash_of_ends, inside, read_json, read_stored
from embodia.schema import stable_dump


class Dataset:
    """One that `ingest` made describes itself. Any other needs a card, whose sources are its features."""

    def __init__(self, root: str | Path, card: Card | None = None, name: str | None = None) -> None:
        self.root = existing(root, "a data set that `embodia ingest` made")
        self.name = name or self.root.name
        self._info = self._read_info()
        self._stamps: dict[Path, str] = {}
        if (self.root / layout.SIDE_FILE).exists():
            self.card = None
            self.embodiment = read_stored(self.root / layout.SIDE_FILE, layout.SideFile).embodiment
            self._video_keys = {camera.name: IMAGES + camera.name for camera in self.embodiment.cameras}
            self._sources = [ACTION, STATE] if self.embodiment.state else [ACTION]
        elif card is not None:
            self.card, self.embodiment = card, card.embodiment
            self._video_keys = {camera.name: camera.source for camera in card.cameras}
            self._sources = list(dict.fromkeys(part.source for part in card.action + card.state))
            self._check_card(card)
        else:
            raise InputError(f"{self.root} does not say what its numbers mean. Describe them with --card.")
        with self._reading(self.root / "meta"):
            read = partial(_read_table, wanted=layout.is_no_statistic)
            self.episodes = pa.concat_tables(each(read, episode_files(self.root), self.root))
            self.episodes = self.episodes.sort_by("episode_index").combine_chunks()
            self.lengths: np.ndarray = self.episodes["length"].to_numpy()
            self.first_rows = np.cumsum(self.lengths) - self.lengths
            self.tasks = layout.task_texts(read(self.root / layout.TASKS).to_pylist())
        self.rows = self._read_all_rows()

    @property
    def described(self) -> dict[str, Any] | None:
        """The card, if it needs one."""
        return stable_dump(self.card) if self.card else None

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.root, self.described)

    def picture_size(self, camera: str) -> tuple[int, int]:
        """Height and width."""
        shape = self._info["features"][self._video_keys[camera]]["shape"]
        return (shape[0], shape[1]) if shape[2] == 3 else (shape[1], shape[2])

    def _read_all_rows(self) -> dict[str, np.ndarray]:
        """ACTION, STATE and "task_index" for every frame, in the order of the episodes."""
        places = self.episodes.select(["data/chunk_index", "data/file_index"]).to_pandas().drop_duplicates()
        files = [self._path("data_path", chunk, file) for chunk, file in places.itertuples(index=False)]
        pieces = each(self._read_rows, files, self.root)
        rows = {key: np.concatenate([piece[key] for piece in pieces]) for key in pieces[0]}
        episodes = np.repeat(self.episodes["episode_index"].to_numpy(), self.lengths)
        if not np.array_equal(rows.pop("episode_index"), episodes):
            raise InputError(
                f"{self.root}: the tables disagree with meta/episodes. Run `embodia ingest` on it."
            )
        rows.setdefault(STATE, np.zeros((len(episodes), 0), np.float32))
        return rows

    def decode(self, camera: str, episode: int, first: int, out: np.ndarray) -> None:
        """Fills `out` with an episode's pictures from frame `first` on."""
        path, start = self._video(camera, episode)
        decoding.decode(path, start + first / self._info["fps"], self._info["fps"], out)

    def video_stamp(self, camera: str, episode: int) -> str:
        """Return a text that changes when the file with an episode's pictures is replaced."""
        path = self._video(camera, episode)[0]
        if path not in self._stamps:
            with self._reading(path):
                about = path.stat()
                self._stamps[path] = f"{about.st_size} {about.st_mtime} {hash_of_ends(path, about.st_size)}"
        return self._stamps[path]

    def _video(self, camera: str, episode: int) -> tuple[Path, float]:
        """Return the file with an episode's pictures, and the second at which they start."""
        key = self._video_keys[camera]
        chunk, file, start = (
            self.episodes[f"videos/{key}/{column}"][episode].as_py()
            for column in ("chunk_index", "file_index", "from_timestamp")
        )
        return self._path("video_path", chunk, file, video_key=key), start

    def _path(self, template: str, chunk: int, file: int, **names: str) -> Path:
        with self._reading(self.root / layout.INFO):
            relative = layout.fill(
                self._info[template], chunk_index=int(chunk), file_index=int(file), **names
            )
        return inside(self.root, relative)

    def _read_rows(self, file: Path) -> dict[str, np.ndarray]:
        with self._reading(file):
            table = _read_table(file, [*self._sources, "task_index", "episode_index"].__contains__)
            numbers = {key: _as_matrix(table[key]) for key in self._sources}
            vectors = self.card.columns(numbers) if self.card else numbers
        for key, values in vectors.items():
            if not np.isfinite(values).all():
                raise InputError(f"{file}: {key} has NaNs. `embodia ingest` sets such episodes aside.")
        return vectors | {
            key: table[key].to_numpy().astype(np.int32) for key in ("task_index", "episode_index")
        }

    def _read_info(self) -> dict[str, Any]:
        if not (self.root / layout.INFO).is_file():
            raise InputError(
                f"{self.root} is not a finished LeRobot data set: it has no {layout.INFO}. "
                "Make one from recordings with `embodia ingest`."
            )
        info = read_json(self.root / layout.INFO)
        if (version := info.get("codebase_version")) != "v3.0":
            raise InputError(f"{self.root} is LeRobot {version}, not v3.0. Convert it with `embodia ingest`.")
        return info

    def _check_card(self, card: Card) -> None:
        treatments = [card.treatment(camera) for camera in card.cameras]
        parts = card.action + card.state
        if any(t.changes_pixels or t.shift for t in treatments) or any(p.shift or p.names for p in parts):
            raise InputError(
                f"The card changes pictures, shifts a stream or picks columns by name, so {self.root} cannot "
                "train where it lies. Convert it with `embodia ingest --card`."
            )
        features = self._info.get("features", {})
        for source in [*self._sources, *self._video_keys.values()]:
            if source not in features:
                hint = suggestion(source, features)
                raise InputError(f"{self.root} has no feature '{source}', which the card names. {hint}")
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
        try:
            yield
        except ConnectionError:
            raise  # the store's fault, and not the data set's
        except (OSError, KeyError, ValueError, pa.ArrowException, BadEpisode) as error:
            cause = str(error).partition("\n")[0]
            raise InputError(
                f"{path} is damaged or not LeRobot v3 ({cause}). Run `embodia inspect`."
            ) from error


def fingerprint(root: Path, card: dict[str, Any] | None = None) -> str:
    """Changes when the data set does, and not when it is moved."""
    digest = hashlib.sha256(json.dumps(card).encode())
    for file in [root / layout.INFO, *sorted(root.glob("meta/*.*"), key=str), *episode_files(root)]:
        digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


def episode_files(root: Path) -> list[Path]:
    return sorted((root / "meta/episodes").glob("*/*.parquet"), key=str)


def _read_table(file: Path, wanted: Callable[[str], bool]) -> pa.Table:
    with open_seekable(file) as stream, pq.ParquetFile(stream) as table:
        # Arrow's threads would call back into Python's file, and may still do so while Python exits.
        return table.read(list(filter(wanted, table.schema_arrow.names)), use_threads=False)


def _as_matrix(column: pa.ChunkedArray) -> np.ndarray:
    values = pc.list_flatten(column, recursive=True) if pa.types.is_nested(column.type) else column
    return values.to_numpy().astype(np.float32, copy=False).reshape(len(column), -1)
