"""This module reads the actions, states and task indices in the data files of a LeRobot v3 data set.

They come as records: a structured array with one element for each frame, and a field for each of the three.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from embodia.datasets.card import Card
from embodia.datasets.episode import ACTION, STATE, BadEpisode
from embodia.embodiment import Embodiment, width
from embodia.errors import InputError
from embodia.platform.storage import mapped
from embodia.platform.storage.blocks import open_seekable
from embodia.platform.storage.files import each, hash_of_ends, is_remote

TASK_INDEX = "task_index"

_EPISODE_INDEX = "episode_index"
_ROWS_AT_ONCE = 2**14
_READ_BUFFER_BYTES = 2**20


class RowReader:
    """A row reader gives the records of one data set. `card` is None for one that describes itself."""

    def __init__(
        self, root: Path, embodiment: Embodiment, card: Card | None, labels: Mapping[str, Sequence[str]]
    ) -> None:
        self._root = root
        self._labels = labels  # the names of the features' columns, by which a card may pick them
        self._card = card
        if card:
            self.features = list(dict.fromkeys(part.source for part in card.action + card.state))
        else:
            self.features = [ACTION, STATE] if embodiment.state else [ACTION]
        self._columns = list(dict.fromkeys([*self.features, TASK_INDEX, _EPISODE_INDEX]))
        self._dtype = np.dtype(
            [
                (ACTION, "<f4", (width(embodiment.action),)),
                (STATE, "<f4", (width(embodiment.state),)),
                (TASK_INDEX, "<i4"),
            ]
        )

    def of_all(self, files: Sequence[Path], episodes: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Return the records of `files`, mapped from the node's cache.

        The files must hold exactly the episodes with these indices and lengths, in this order.
        """

        def key() -> object:
            stamps = each(file_stamp, files, self._root)
            if not is_remote(self._root):  # a copy may keep the time of modification, but never this one
                stamps += [str(file.stat().st_ctime_ns) for file in files]
            return str(self._root), self._card, self._labels, stamps, episodes.tobytes(), lengths.tobytes()

        total = sum(lengths.tolist())
        return mapped.shared_array(key, self._dtype, total, lambda: self._blocks(files, episodes, lengths))

    def of_episode(self, file: Path, episode: int, length: int) -> np.ndarray:
        """Return the records of the episode with this index, from only the row groups that hold it."""
        pieces = [np.empty(0, self._dtype)]
        with _parquet(file) as table:
            for group in range(table.num_row_groups):
                indices = table.read_row_group(group, [_EPISODE_INDEX], use_threads=False)[_EPISODE_INDEX]
                is_wanted = pc.equal(indices, episode)
                if pc.any(is_wanted).as_py():
                    rows = table.read_row_group(group, self._columns, use_threads=False)
                    pieces.append(self._records(rows.filter(is_wanted), file))
        records = np.concatenate(pieces)
        if len(records) != length:
            raise self._disagreement(
                f"episode {episode} has {len(records):,} rows and a length of {length:,}"
            )
        return records

    def _blocks(
        self, files: Sequence[Path], episodes: np.ndarray, lengths: np.ndarray
    ) -> Iterator[np.ndarray]:
        """Yield all records a few at a time, and check each row's episode against the lengths."""
        stored = sum(each(_row_count, files, self._root))
        declared = sum(lengths.tolist())
        if stored != declared:
            raise self._disagreement(f"they have {stored:,} rows, and the lengths add up to {declared:,}")
        ends = np.cumsum(lengths)
        done = 0
        for file in files:
            with _parquet(file) as table:
                for batch in table.iter_batches(_ROWS_AT_ONCE, columns=self._columns, use_threads=False):
                    rows = pa.table(batch)
                    expected = episodes[np.searchsorted(ends, done + np.arange(len(rows)), side="right")]
                    misplaced = np.flatnonzero(rows[_EPISODE_INDEX].to_numpy() != expected)
                    if len(misplaced):
                        episode = expected[misplaced[0]]
                        raise self._disagreement(f"{file} has other rows in the place of episode {episode}")
                    done += len(rows)
                    yield self._records(rows, file)
        pa.default_memory_pool().release_unused()

    def _records(self, rows: pa.Table, file: Path) -> np.ndarray:
        numbers = {key: _as_matrix(rows[key]) for key in self.features}
        records = np.empty(len(rows), self._dtype)
        for key, values in (self._card.columns(numbers, self._labels) if self._card else numbers).items():
            if not np.isfinite(values).all():
                raise InputError(f"{file}: {key} has NaNs. `embodia ingest` sets such episodes aside.")
            records[key] = values.reshape(records[key].shape)
        records[TASK_INDEX] = rows[TASK_INDEX].to_numpy()
        return records

    def _disagreement(self, how: str) -> InputError:
        return InputError(
            f"{self._root}: the tables disagree with meta/episodes: {how}. Run `embodia ingest` on it."
        )


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn an error in the block into an `InputError` that names `path` as damaged."""
    try:
        yield
    except ConnectionError:
        raise  # the store is at fault, and not the data set
    except (OSError, LookupError, TypeError, ValueError, pa.ArrowException, BadEpisode) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"{path} is damaged or not LeRobot v3 ({cause}). Run `embodia inspect`.") from error


def read_column(files: Sequence[Path], key: str) -> np.ndarray:
    """Return one feature of all the rows in `files`, as float32 [rows, width]. A missing value is NaN."""

    def read(file: Path) -> np.ndarray:
        with _parquet(file) as table:
            return _as_matrix(table.read([key], use_threads=False)[key])

    return np.concatenate(each(read, files, files[0]))


def file_stamp(path: Path) -> str:
    """Return a text that changes when a data set's file is replaced or written to."""
    with reading(path):
        stat = path.stat()
        return f"{stat.st_size} {stat.st_mtime} {hash_of_ends(path, stat.st_size)}"


@contextmanager
def _parquet(file: Path) -> Iterator[pq.ParquetFile]:
    """Open a data file. Read it without Arrow's threads, which may call into Python as it exits."""
    # From a store, a row group's columns come whole, which takes the fewest requests.
    buffer_size = 0 if is_remote(file) else _READ_BUFFER_BYTES
    with (
        reading(file),
        open_seekable(file) as stream,
        pq.ParquetFile(stream, buffer_size=buffer_size, pre_buffer=False) as table,
    ):
        yield table


def _row_count(file: Path) -> int:
    with _parquet(file) as table:
        return table.metadata.num_rows


def _as_matrix(column: pa.ChunkedArray) -> np.ndarray:
    """Return a column of scalars or of lists as float32 [rows, width]."""
    values = pc.list_flatten(column, recursive=True) if pa.types.is_nested(column.type) else column
    return values.to_numpy().astype(np.float32, copy=False).reshape(len(column), -1)
