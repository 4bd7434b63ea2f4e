"""This module reads one episode's rows and pictures from the Parquet data files of a LeRobot data set."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import repeat

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from embodia.datasets.episode import BadEpisode
from embodia.datasets.readers import arrow
from embodia.datasets.readers.lerobot_meta import Metadata, leads_outside
from embodia.platform.storage import Source

_EPISODE_COLUMN = "episode_index"


def read_rows(source: Source, data_file: str, episode: int, shares_files: bool) -> pa.Table:
    """Return the numeric and text columns of an episode's rows.

    Rows are chosen by their episode index, because the row ranges in the metadata are sometimes wrong.
    """
    if not source.exists(data_file):
        raise BadEpisode(f"the file {data_file} is missing.")
    with arrow.open_parquet(source, data_file) as file:
        row_groups = _row_groups_of(file, episode)
    table = _read_row_groups(source, data_file, source.stamp(data_file), row_groups)
    if _EPISODE_COLUMN not in table.column_names or not shares_files:
        return table
    return table.filter(pc.equal(table[_EPISODE_COLUMN], episode))


def read_images(meta: Metadata, data_file: str, camera: str, episode: int) -> Iterator[bytes]:
    """Yield the PNG or JPEG file of each of an episode's frames, from a camera that is stored as images.

    A cell holds the file itself, or a struct with the file's `bytes` or its `path` in the data set.
    """
    with arrow.open_parquet(meta.source, data_file) as file:
        for row_group in _row_groups_of(file, episode):
            if meta.shares_files:
                row_episodes = arrow.read_column(file, row_group, _EPISODE_COLUMN)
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


def _row_groups_of(file: pq.ParquetFile, episode: int) -> tuple[int, ...]:
    """Return the row groups that may hold the episode by their statistics, or all of them if none does."""
    all_groups = tuple(range(file.num_row_groups))
    leaf_paths = arrow.leaf_paths(file)
    if _EPISODE_COLUMN not in leaf_paths:
        return all_groups
    column = leaf_paths.index(_EPISODE_COLUMN)

    def may_hold_episode(row_group: int) -> bool:
        statistics = file.metadata.row_group(row_group).column(column).statistics
        if not statistics or not statistics.has_min_max:
            return True
        return statistics.min <= episode <= statistics.max

    return tuple(filter(may_hold_episode, all_groups)) or all_groups


@lru_cache(maxsize=1)  # the next episode is most often in the same row groups
def _read_row_groups(
    source: Source, data_file: str, stamp: tuple[int, str], row_groups: tuple[int, ...]
) -> pa.Table:
    """Read the numeric and text columns. `stamp` only keeps the cache from serving a file that changed."""
    with arrow.open_parquet(source, data_file) as file:
        columns = [
            field.name
            for field in file.schema_arrow
            if arrow.is_numeric(field.type) or arrow.is_text(field.type)
        ]
        return file.read_row_groups(row_groups, columns, use_threads=False)
