"""Where things lie in a LeRobot v3 data set, and the one side file that we add to it."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa
from pydantic import Field

from embodia.datasets.card import Card
from embodia.datasets.episode import Generated
from embodia.embodiment import Embodiment
from embodia.schema import Schema

INFO = "meta/info.json"  # written last: a data set without it is unfinished
STATS = "meta/stats.json"
TASKS = "meta/tasks.parquet"
EPISODES = "meta/episodes/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
DATA = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
VIDEO = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
SIDE_FILE = "meta/embodia.json"
FILES_PER_CHUNK = 1000
GENERATED = "generated"  # a column of the episodes, which a wholly real data set lacks


def fill(template: str, **values: Any) -> str:
    """A path from a template in the metadata. Not by str.format, in which a template can do much more."""
    return re.sub(
        r"\{(\w+)(?::0(\d)d)?\}", lambda m: str(values.get(m[1], m[0])).zfill(int(m[2] or 0)), template
    )


def task_texts(rows: Iterable[Mapping[str, Any]]) -> dict[int, str]:
    """Older LeRobot keeps the text in an unnamed index."""
    return {int(row["task_index"]): row.get("task", row.get("__index_level_0__")) or "" for row in rows}


def is_no_statistic(column: str) -> bool:
    """Each episode's statistics are most of meta/episodes, and nothing here reads them."""
    return not column.startswith("stats/")


def generated(episodes: pa.Table) -> list[Generated | None]:
    """The origin of each episode that is not real."""
    if GENERATED not in episodes.column_names:
        return [None] * len(episodes)
    return [origin_of(row) for row in episodes[GENERATED].to_pylist()]


def origin_of(value: Any) -> Generated | None:
    """Another program's data set may have a column of that name, with another meaning."""
    ours = isinstance(value, dict) and value.keys() == Generated.model_fields.keys()
    return Generated(**value) if ours else None


class Rejection(Schema):
    source: str
    reason: str


class SideFile(Schema):
    version: int = 1
    embodiment: Embodiment
    rejected: tuple[Rejection, ...] = ()
    card: Card | None = None  # as it was applied, with what it assumes
    notes: dict[str, int] = Field(default_factory=dict)  # what ingest said, and of how many episodes
