"""This module reads one episode's rows and pictures from the Parquet data files of a LeRobot data set."""

import math
from collections import Counter, defaultdict
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import repeat

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from embodia.datasets import limits
from embodia.datasets.episode import BadEpisode, reading
from embodia.datasets.readers import arrow
from embodia.datasets.readers.lerobot_meta import Metadata, computed_once, leads_outside

EPISODE_COLUMN = "episode_index"
_GROWTH = 1.1  # the part of a remote row group that is read grows by this factor, to serve several episodes


@dataclass(frozen=True)
class Rows:
    """These are the rows of one episode, in the order of their frame indexes."""

    table: pa.Table  # the numeric and text columns
    files: list[str]  # the data files that hold them
    order: np.ndarray | None  # where each row is stored among the episode's, if they are stored out of order


def find_rows(meta: Metadata, named_file: str, episode: int, length: int | None) -> Rows:
    """Return an episode's rows, of which the metadata gives the file and the number.

    Rows are chosen by their episode index, in any file, as LeRobot does. Edits and merges often leave the
    metadata's file indexes and row ranges stale.
    """
    files = [named_file] if meta.source.exists(named_file) else []
    tables = [_read_rows(meta, name, episode) for name in files]
    if meta.shares_files and sum(map(len, tables)) < (length or 1):
        files = list(row_counts(meta).get(episode, files))
        tables = [_read_rows(meta, name, episode) for name in files]
    if not files:
        raise BadEpisode(f"the file {named_file} is missing.")
    table = pa.concat_tables(tables, promote_options="permissive")
    if not len(table) or (length and len(table) != length):
        raise BadEpisode(f"it has {len(table)} rows, and the metadata says {length}.")
    order = _frame_order(table)
    return Rows(table if order is None else table.take(order), files, order)


@computed_once
def row_counts(meta: Metadata) -> dict[int, dict[str, int]]:
    """Count each episode's rows in each data file of a v3 data set. A damaged file counts as empty."""
    counts: dict[int, dict[str, int]] = defaultdict(dict)
    for name in meta.data_files():
        in_file: Counter[int] = Counter()
        with suppress(BadEpisode), reading(), arrow.open_parquet(meta.source, name) as file:
            for batch in file.iter_batches(columns=[EPISODE_COLUMN], use_threads=False):
                episodes, rows = np.unique(batch[EPISODE_COLUMN].to_numpy(), return_counts=True)
                in_file.update(dict(zip(episodes.astype(int).tolist(), rows.tolist(), strict=True)))
        for episode, count in in_file.items():
            counts[episode][name] = count
    return dict(counts)


def read_images(meta: Metadata, rows: Rows, camera: str, episode: int) -> Iterator[bytes]:
    """Yield the PNG or JPEG file of each of an episode's frames, from a camera that is stored as images."""
    images = (image for name in rows.files for image in images_in(meta, name, camera, episode))
    if rows.order is None:
        return images
    stored = list(images)
    return (stored[position] for position in rows.order)


def images_in(meta: Metadata, data_file: str, camera: str, episode: int) -> Generator[bytes]:
    """Yield the picture files that one data file holds for an episode, in the order in which it does.

    A cell holds the file itself, or a struct with the file's `bytes` or its `path` in the data set.
    """
    with arrow.open_parquet(meta.source, data_file) as file:
        for row_group in _row_groups_of(meta, file, episode):
            if meta.shares_files:
                row_episodes = arrow.read_column(file, row_group, EPISODE_COLUMN)
            else:
                row_episodes = [episode] * file.metadata.row_group(row_group).num_rows
            paths = _image_paths(file, row_group, camera)
            images = _embedded_images(file, row_group, camera)
            for row_episode, image, path in zip(row_episodes, images, paths, strict=False):
                if row_episode == episode:
                    yield image or _read_image_file(meta, path or "")


def _image_paths(file: pq.ParquetFile, row_group: int, camera: str) -> Iterable[str | None]:
    if f"{camera}.path" in arrow.leaf_paths(file):
        return arrow.read_column(file, row_group, f"{camera}.path")
    return repeat(None)


def _embedded_images(file: pq.ParquetFile, row_group: int, camera: str) -> Iterable[bytes | None]:
    stored = arrow.leaf_paths(file)
    for leaf_path in (camera, f"{camera}.bytes"):
        if leaf_path in stored:
            return arrow.stream_column(file, row_group, leaf_path)
    return repeat(None)


def _read_image_file(meta: Metadata, path: str) -> bytes:
    if leads_outside(path):
        raise BadEpisode(f"it names the picture {path}, which lies outside the data set.")
    return meta.source.read(meta.root + path)


def _frame_order(table: pa.Table) -> np.ndarray | None:
    """Return the order that sorts rows by their frame index, or None if there is nothing to sort."""
    if "frame_index" not in table.column_names or pa.types.is_nested(table["frame_index"].type):
        return None
    frames = table["frame_index"].to_numpy()
    _, order = np.unique(frames, return_index=True)
    needs_sorting = len(order) == len(frames) and (np.diff(order) < 0).any()
    return order if needs_sorting else None


def _read_rows(meta: Metadata, data_file: str, episode: int) -> pa.Table:
    """Return the numeric and text columns of the rows that one data file holds for an episode."""
    stamp = meta.source.stamp(data_file)
    with arrow.open_parquet(meta.source, data_file, _footer(meta, data_file, stamp)) as file:
        row_groups = _row_groups_of(meta, file, episode)
        is_shared = meta.shares_files and EPISODE_COLUMN in file.schema_arrow.names
        row_count = _rows_needed(file, row_groups, episode) if is_shared and meta.source.remote else None
    table = _read_row_groups(meta, data_file, stamp, row_groups, row_count)
    return table.filter(pc.equal(table[EPISODE_COLUMN], episode)) if is_shared else table


def row_groups_holding(meta: Metadata, data_file: str, episode: int) -> tuple[int, ...]:
    """Return the row groups of a data file that may hold an episode."""
    footer = _footer(meta, data_file, meta.source.stamp(data_file))
    with arrow.open_parquet(meta.source, data_file, footer) as file:
        return _row_groups_of(meta, file, episode)


def _rows_needed(file: pq.ParquetFile, row_groups: tuple[int, ...], episode: int) -> int:
    """Return how many rows of the row groups reach the episode's end, so that --limit downloads little."""
    episodes = file.read_row_groups(row_groups, [EPISODE_COLUMN], use_threads=False)[0].to_numpy()
    last_row = np.flatnonzero(episodes == episode).max(initial=0)
    return math.ceil(_GROWTH ** math.ceil(math.log(last_row + 1, _GROWTH)))


def _row_groups_of(meta: Metadata, file: pq.ParquetFile, episode: int) -> tuple[int, ...]:
    """Return the row groups that may hold the episode by their statistics, or all of them if none does."""
    all_groups = tuple(range(file.num_row_groups))
    leaf_paths = arrow.leaf_paths(file)
    if not meta.shares_files or EPISODE_COLUMN not in leaf_paths:
        return all_groups
    column = leaf_paths.index(EPISODE_COLUMN)

    def may_hold_episode(row_group: int) -> bool:
        statistics = file.metadata.row_group(row_group).column(column).statistics
        if not statistics or not statistics.has_min_max:
            return True
        return statistics.min <= episode <= statistics.max

    return tuple(filter(may_hold_episode, all_groups)) or all_groups


# The next episode is most often in the same file. `stamp` keeps a cache from serving a file that changed.
@lru_cache(maxsize=2)
def _footer(meta: Metadata, data_file: str, stamp: tuple[int, str]) -> pq.FileMetaData:
    with arrow.open_parquet(meta.source, data_file) as file:
        return file.metadata


@lru_cache(maxsize=2)
def _read_row_groups(
    meta: Metadata, data_file: str, stamp: tuple[int, str], row_groups: tuple[int, ...], row_count: int | None
) -> pa.Table:
    """Read the numeric and text columns of some row groups, or of at least their first `row_count` rows."""
    with arrow.open_parquet(meta.source, data_file, _footer(meta, data_file, stamp)) as file:
        fields = [
            field
            for field in file.schema_arrow
            if (arrow.is_numeric(field.type) or arrow.is_text(field.type))
            and meta.declared_width(field.name) <= limits.WIDEST_STREAM
        ]
        columns = [field.name for field in fields]
        if row_count is None:
            return file.read_row_groups(row_groups, columns, use_threads=False)
        batches = []
        for batch in file.iter_batches(row_count, row_groups, columns, use_threads=False):
            batches.append(batch)
            if sum(map(len, batches)) >= row_count:
                break
        return pa.Table.from_batches(batches, pa.schema(fields))
