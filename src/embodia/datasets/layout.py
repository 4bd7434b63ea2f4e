"""This module says where things lie in a LeRobot v3 data set, and defines the side file that we add to it."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa
from pydantic import Field

from embodia.datasets.card import Card
from embodia.datasets.episode import Generated
from embodia.embodiment import Embodiment
from embodia.schema import Schema

INFO = "meta/info.json"  # written last, so a data set without it is unfinished
STATS = "meta/stats.json"
TASKS = "meta/tasks.parquet"
EPISODES = "meta/episodes/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
DATA = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
VIDEO = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
SIDE_FILE = "meta/embodia.json"
FILES_PER_CHUNK = 1000
GENERATED = "generated"  # a column of the episodes' table, which a wholly real data set lacks

_PLACEHOLDER = re.compile(r"\{(?P<name>\w+)(?::0(?P<digits>\d)d)?\}")  # {name} or {name:03d}


def fill(template: str, **values: Any) -> str:
    """Return the path that a template in a data set's metadata gives. An unknown placeholder stays as it is.

    The template is not trusted, so this avoids `str.format`, in which a template can do much more.
    """

    def substitute(placeholder: re.Match[str]) -> str:
        value = values.get(placeholder["name"], placeholder[0])
        return str(value).zfill(int(placeholder["digits"] or 0))

    return _PLACEHOLDER.sub(substitute, template)


def file_indices(file_number: int, prefix: str = "") -> dict[str, int]:
    """Return the `chunk_index` and the `file_index` by which LeRobot locates the nth file of a kind."""
    chunk, file = divmod(file_number, FILES_PER_CHUNK)
    return {f"{prefix}chunk_index": chunk, f"{prefix}file_index": file}


def task_texts(rows: Iterable[Mapping[str, Any]]) -> dict[int, str]:
    """Return the instruction for each `task_index`, given the rows of the tasks' table."""
    # Older versions of LeRobot keep the text in an unnamed index.
    return {int(row["task_index"]): row.get("task", row.get("__index_level_0__")) or "" for row in rows}


def is_needed_column(column: str) -> bool:
    """Tell whether a column of meta/episodes is worth reading. Most are statistics, which nothing needs."""
    return not column.startswith("stats/")


def generated(episodes: pa.Table) -> list[Generated | None]:
    """Return each episode's origin if a world model made it, and None for a real episode."""
    if GENERATED not in episodes.column_names:
        return [None] * len(episodes)
    return [parse_generated(value) for value in episodes[GENERATED].to_pylist()]


def parse_generated(value: Any) -> Generated | None:
    """Parse one value of the `generated` column, or return None if it is not an origin that we wrote."""
    # Another program's data set may have a column of that name, with another meaning.
    is_ours = isinstance(value, dict) and value.keys() == Generated.model_fields.keys()
    return Generated(**value) if is_ours else None


class Rejection(Schema):
    """A rejection names an episode that `ingest` set aside, and says why."""

    source: str
    reason: str


class SideFile(Schema):
    """The side file holds what LeRobot's metadata has no place for, above all what the numbers mean."""

    version: int = 1
    embodiment: Embodiment
    rejected: tuple[Rejection, ...] = ()
    card: Card | None = None  # the card as it was applied, with what it assumes
    notes: dict[str, int] = Field(default_factory=dict)  # each note of `ingest`, with its count of episodes
