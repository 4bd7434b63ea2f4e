"""This module reads the metadata of a LeRobot data set, v2.0 to v3.0, as its many writers leave it."""

import json
import math
from collections.abc import Callable
from functools import cached_property, wraps
from typing import Any, cast

from embodia.datasets import layout
from embodia.datasets.episode import BadEpisode, reading
from embodia.datasets.readers import arrow
from embodia.errors import InputError
from embodia.platform.storage import Source

_VERSIONS = ("v2.0", "v2.1", "v3.0")
_REQUIRED_KEYS = {"features", "fps", "data_path"}
_DEFAULT_EPISODES_PER_CHUNK = 1000


def leads_outside(path: str) -> bool:
    """Tell whether a path that a data set names could lead out of the data set's folder."""
    return path.startswith("/") or ".." in path.split("/")


class Metadata:
    """This class gives access to the `meta/` folder of one data set.

    `root` is the data set's folder within the source, which is empty or ends in a slash. A `row` is one
    episode's metadata, as `episodes` lists it.
    """

    def __init__(self, source: Source, root: str) -> None:
        self.source = source
        self.root = root
        self.results: dict[tuple[Any, ...], Any] = {}  # of the functions that are `computed_once`
        self.info = source.read_json(root + layout.INFO)
        version = str(self.info.get("codebase_version"))
        if version not in _VERSIONS or not self.info.keys() >= _REQUIRED_KEYS:
            raise InputError(
                f"{source.locate(root + layout.INFO)} is not of LeRobot v2.0, v2.1 or v3.0 (its version is "
                f"{version}), or lacks `features`, `fps` or `data_path`. Convert or mend it."
            )
        self.shares_files = version == "v3.0"  # before that, each episode had files of its own
        self.features: dict[str, dict[str, Any]] = self.info["features"]
        self.fps = float(self.info["fps"])
        if not 0 < self.fps < math.inf:
            raise InputError(f"{source.locate(root + layout.INFO)} gives the rate {self.fps:g}. Mend `fps`.")

    def __getstate__(self) -> dict[str, Any]:
        """Leave out all that lists episodes, as workers are told which ones to read."""
        return {name: value for name, value in vars(self).items() if name != "episodes"} | {"results": {}}

    def keys(self, dtype: str) -> list[str]:
        """Return the names of the features of one dtype, such as "video" or "image"."""
        return [key for key, feature in self.features.items() if feature.get("dtype") == dtype]

    def shape(self, key: str) -> list[int]:
        """Return the shape that a feature is declared with, which is empty if it has none."""
        shape = self.features.get(key, {}).get("shape")
        return shape if isinstance(shape, list) and all(isinstance(side, int) for side in shape) else []

    def declared_width(self, key: str) -> int:
        """Return the number of values that a feature is declared to have in a row."""
        return math.prod(self.shape(key))

    def video_info(self, key: str) -> dict[str, Any]:
        """Return a video feature's details, which writers store under either of two names."""
        return self.features[key].get("info") or self.features[key].get("video_info") or {}

    def tasks(self) -> dict[int, str]:
        """Return the instruction for each task index."""
        rows = self._read_rows("meta/tasks.parquet" if self.shares_files else "meta/tasks.jsonl")
        return layout.task_texts(rows)

    @cached_property
    def episodes(self) -> list[dict[str, Any]]:
        """Each episode's row, file by file, and by episode index within a file."""
        files = self._tables("meta/episodes/") if self.shares_files else [f"{self.root}meta/episodes.jsonl"]
        if not files:
            folder = self.source.locate(f"{self.root}meta/episodes/")
            raise InputError(f"{folder} holds no table of episodes. Copy it again.")
        episodes = []
        for name in files:
            rows = self._read_rows(name.removeprefix(self.root))
            episodes += sorted(rows, key=lambda row: row["episode_index"])
        return episodes

    def data_files(self) -> list[str]:
        """List all Parquet files of frames, whether or not the metadata names them."""
        return self._tables("data/")

    def data_file(self, row: dict[str, Any]) -> str:
        """Return the Parquet file that the metadata names for an episode's frames."""
        return self._fill_path("data_path", row, "data")

    def video(self, row: dict[str, Any], key: str) -> tuple[str, float | None, float | None]:
        """Return the video file of one camera, and the episode's start and end in it, in seconds.

        Each camera numbers its files by itself. The result is hashed with the `Entry`, so keep it a plain
        tuple.
        """
        start = row.get(f"videos/{key}/from_timestamp")
        end = row.get(f"videos/{key}/to_timestamp")
        return self._fill_path("video_path", row, f"videos/{key}", video_key=key), start, end

    def indexes(self, row: dict[str, Any], prefix: str) -> dict[str, int]:
        """Return the value of each placeholder of a path template, from the row's columns under `prefix`."""
        episode = int(row["episode_index"])
        chunk_index = _stored_index(row, prefix, "chunk_index")
        file_index = _stored_index(row, prefix, "file_index")
        if self.shares_files:
            episode_chunk = chunk_index
        else:
            episode_chunk = episode // self.info.get("chunks_size", _DEFAULT_EPISODES_PER_CHUNK)
        return {
            "episode_index": episode,
            "episode_chunk": episode_chunk,
            "episode_file": file_index,
            "chunk_index": chunk_index,
            "file_index": file_index,
        }

    def _tables(self, folder: str) -> list[str]:
        return [name for name in self.source.under(self.root + folder) if name.lower().endswith(".parquet")]

    def _fill_path(self, template_key: str, row: dict[str, Any], prefix: str, **values: Any) -> str:
        """Fill in a path template from info.json, with the indexes that the row has under `prefix`."""
        path = layout.fill(self.info[template_key], **values, **self.indexes(row, prefix))
        if leads_outside(path):
            info_file = self.source.locate(self.root + layout.INFO)
            raise InputError(
                f"{info_file} names the file {path}, which lies outside the data set. Mend `{template_key}`."
            )
        return self.root + path

    def _read_rows(self, relative_name: str) -> list[dict[str, Any]]:
        """Read a JSON Lines file, or a Parquet table without its columns of statistics."""
        name = self.root + relative_name
        if not self.source.exists(name):
            raise InputError(f"{self.source.locate(name)} is missing. Copy the data set again.")
        try:
            with reading(self.source.locate(name)):
                if name.endswith(".jsonl"):
                    return [json.loads(line) for line in self.source.read(name).splitlines() if line.strip()]
                with arrow.open_parquet(self.source, name) as file:
                    columns = list(filter(layout.is_needed_column, file.schema_arrow.names))
                    return file.read(columns, use_threads=False).to_pylist()
        except BadEpisode as error:
            raise InputError(str(error)) from error


def computed_once[F: Callable[..., Any]](function: F) -> F:
    """Cache a function of a `Metadata` in that object, so that the results are freed together with it."""

    @wraps(function)
    def cached(meta: Metadata, *arguments: Any) -> Any:
        key = (function, *arguments)
        if key not in meta.results:
            meta.results[key] = function(meta, *arguments)
        return meta.results[key]

    return cast(F, cached)


def _stored_index(row: dict[str, Any], prefix: str, name: str) -> int:
    """Return an index that writers store as `prefix/name` or `prefix_name`, or 0 if there is none."""
    return int(row.get(f"{prefix}/{name}", row.get(f"{prefix}_{name}")) or 0)
