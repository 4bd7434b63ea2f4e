"""The metadata of a LeRobot data set, v2.0 to v3.0, as its many writers leave it."""

import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from embodia.datasets import layout
from embodia.datasets.episode import BadEpisode, reading
from embodia.errors import InputError
from embodia.platform.storage import Source


class Metadata:
    """`root` is the data set's folder within the source: empty, or ending in a slash."""

    def __init__(self, source: Source, root: str) -> None:
        self.source, self.root = source, root
        self.info = source.read_json(root + layout.INFO)
        version = str(self.info.get("codebase_version"))
        if (
            version not in ("v2.0", "v2.1", "v3.0")
            or not {"features", "fps", "data_path"} <= self.info.keys()
        ):
            raise InputError(
                f"{source.locate(root + layout.INFO)} is not of LeRobot v2.0, v2.1 or v3.0 (its version is "
                f"{version}), or lacks `features`, `fps` or `data_path`. Convert or mend it."
            )
        self.shares_files = version == "v3.0"
        self.features: dict[str, dict[str, Any]] = self.info["features"]
        self.fps = float(self.info["fps"])

    def keys(self, dtype: str) -> list[str]:
        return [key for key, feature in self.features.items() if feature.get("dtype") == dtype]

    def video_info(self, key: str) -> dict[str, Any]:
        return self.features[key].get("info") or self.features[key].get("video_info") or {}

    def is_depth(self, key: str) -> bool:
        return any(self.video_info(key).get(name) for name in ("is_depth_map", "video.is_depth_map"))

    def tasks(self) -> dict[int, str]:
        rows = self._rows("meta/tasks.parquet" if self.shares_files else "meta/tasks.jsonl")
        return layout.task_texts(rows)

    def episodes(self) -> Iterator[dict[str, Any]]:
        folder = f"{self.root}meta/episodes/"
        tables = [name for name in self.source.ending(".parquet") if name.startswith(folder)]
        if self.shares_files and not tables:
            raise InputError(f"{self.source.locate(folder)} holds no table of episodes. Copy it again.")
        for name in tables if self.shares_files else [f"{self.root}meta/episodes.jsonl"]:
            yield from sorted(self._rows(name.removeprefix(self.root)), key=lambda row: row["episode_index"])

    def data_file(self, row: dict[str, Any]) -> str:
        return self._path("data_path", row, "data")

    def video(self, row: dict[str, Any], key: str) -> tuple[str, float | None, float | None]:
        """Its file, which has its own number for each camera, and its start and end there."""
        start, end = (row.get(f"videos/{key}/{edge}_timestamp") for edge in ("from", "to"))
        return self._path("video_path", row, f"videos/{key}", video_key=key), start, end

    def column_names(self, key: str, width: int) -> list[str] | None:
        names = self.features.get(key, {}).get("names")
        names = next(iter(names.values()), None) if isinstance(names, dict) else names
        usable = (
            isinstance(names, list) and len({str(name).casefold() for name in names}) == len(names) == width
        )
        return list(map(str, names)) if usable and names else None

    def _path(self, template: str, row: dict[str, Any], prefix: str, **values: Any) -> str:
        episode = int(row["episode_index"])
        chunk, file = (
            int(row.get(f"{prefix}/{name}", row.get(f"{prefix}_{name}")) or 0)
            for name in ("chunk_index", "file_index")
        )
        episode_chunk = chunk if self.shares_files else episode // self.info.get("chunks_size", 1000)
        values |= {"episode_index": episode, "episode_chunk": episode_chunk, "episode_file": file}
        values |= {"chunk_index": chunk, "file_index": file}
        path = layout.fill(self.info[template], **values)
        if path.startswith("/") or ".." in path.split("/"):
            where = self.source.locate(self.root + layout.INFO)
            raise InputError(
                f"{where} names the file {path}, which lies outside the data set. Mend `{template}`."
            )
        return self.root + path

    def _rows(self, name: str) -> list[dict[str, Any]]:
        name = self.root + name
        if not self.source.exists(name):
            raise InputError(f"{self.source.locate(name)} is missing. Copy the data set again.")
        try:
            with reading(self.source.locate(name)):
                data = self.source.read(name)
                if name.endswith(".jsonl"):
                    return [json.loads(line) for line in data.splitlines() if line.strip()]
                table = pq.ParquetFile(pa.BufferReader(data))
                wanted = list(filter(layout.is_no_statistic, table.schema_arrow.names))
                return table.read(wanted, use_threads=False).to_pylist()
        except BadEpisode as error:
            raise InputError(str(error)) from error
