"""This module reads the metadata of a LeRobot data set, v2.0 to v3.0, as its many writers leave it."""

import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from embodia.datasets import layout
from embodia.datasets.episode import BadEpisode, reading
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
    episode's metadata, as `episodes` yields it.
    """

    def __init__(self, source: Source, root: str) -> None:
        self.source = source
        self.root = root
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

    def keys(self, dtype: str) -> list[str]:
        """Return the names of the features of one dtype, such as "video" or "image"."""
        return [key for key, feature in self.features.items() if feature.get("dtype") == dtype]

    def video_info(self, key: str) -> dict[str, Any]:
        """Return a video feature's details, which writers store under either of two names."""
        return self.features[key].get("info") or self.features[key].get("video_info") or {}

    def is_depth(self, key: str) -> bool:
        """Tell whether a feature is declared to be a depth map."""
        return any(self.video_info(key).get(name) for name in ("is_depth_map", "video.is_depth_map"))

    def tasks(self) -> dict[int, str]:
        """Return the instruction for each task index."""
        rows = self._read_rows("meta/tasks.parquet" if self.shares_files else "meta/tasks.jsonl")
        return layout.task_texts(rows)

    def episodes(self) -> Iterator[dict[str, Any]]:
        """Yield each episode's row, file by file, and by episode index within a file."""
        folder = f"{self.root}meta/episodes/"
        if self.shares_files:
            files = [name for name in self.source.ending(".parquet") if name.startswith(folder)]
        else:
            files = [f"{self.root}meta/episodes.jsonl"]
        if not files:
            raise InputError(f"{self.source.locate(folder)} holds no table of episodes. Copy it again.")
        for name in files:
            rows = self._read_rows(name.removeprefix(self.root))
            yield from sorted(rows, key=lambda row: row["episode_index"])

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

    def column_names(self, key: str, width: int) -> list[str] | None:
        """Return the names of a feature's columns, if it has one for each and they differ beyond case."""
        names = self.features.get(key, {}).get("names")
        if isinstance(names, dict):  # as in {"motors": [...]}
            names = next(iter(names.values()), None)
        if not isinstance(names, list) or not names:
            return None
        distinct = {str(name).casefold() for name in names}
        return list(map(str, names)) if len(distinct) == len(names) == width else None

    def _fill_path(self, template_key: str, row: dict[str, Any], prefix: str, **values: Any) -> str:
        """Fill in a path template from info.json, with the indexes that the row has under `prefix`."""
        episode = int(row["episode_index"])
        chunk_index = _stored_index(row, prefix, "chunk_index")
        file_index = _stored_index(row, prefix, "file_index")
        if self.shares_files:
            episode_chunk = chunk_index
        else:
            episode_chunk = episode // self.info.get("chunks_size", _DEFAULT_EPISODES_PER_CHUNK)
        values |= {"episode_index": episode, "episode_chunk": episode_chunk, "episode_file": file_index}
        values |= {"chunk_index": chunk_index, "file_index": file_index}
        path = layout.fill(self.info[template_key], **values)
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
                data = self.source.read(name)
                if name.endswith(".jsonl"):
                    return [json.loads(line) for line in data.splitlines() if line.strip()]
                file = pq.ParquetFile(pa.BufferReader(data))
                columns = list(filter(layout.is_needed_column, file.schema_arrow.names))
                return file.read(columns, use_threads=False).to_pylist()
        except BadEpisode as error:
            raise InputError(str(error)) from error


def _stored_index(row: dict[str, Any], prefix: str, name: str) -> int:
    """Return an index that writers store as `prefix/name` or `prefix_name`, or 0 if there is none."""
    return int(row.get(f"{prefix}/{name}", row.get(f"{prefix}_{name}")) or 0)
