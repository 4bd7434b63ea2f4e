"""This module reads a plain folder of tables and videos."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from embodia.datasets import limits
from embodia.datasets.readers import Entry, Reader, arrow, csv_table
from embodia.datasets.recording import TASK, Recording
from embodia.platform.storage import Source
from embodia.platform.storage.source import beside

TABLE = "table"  # the stream that holds the columns with one number in a cell
VIDEO_SUFFIXES = (".mp4", ".mov", ".mkv", ".webm", ".avi")
_TABLE_SUFFIXES = (".csv", ".tsv", ".parquet")
_SEPARATORS = "_-. /"  # between a table's name and a file's role, as in ep1_front.mp4


class FolderReader(Reader):
    """This reader takes one CSV or Parquet table for each episode, and a video from each camera.

    A video or text file belongs to the table whose name its own starts with, or else to the only table in a
    folder above it. The rest of its name is its role, such as a camera's name or "task". An entry's key maps
    each such file to its role.
    """

    @staticmethod
    def recognises(source: Source) -> bool:
        return bool(source.ending(*_TABLE_SUFFIXES))

    def episodes(self) -> Iterator[Entry]:
        tables = self.source.ending(*_TABLE_SUFFIXES)
        table_by_prefix = _tables_by_prefix(tables)
        roles: dict[str, dict[str, str]] = defaultdict(dict)
        for name in self.source.ending(*VIDEO_SUFFIXES, ".txt"):
            prefix = _longest_prefix(name, table_by_prefix)
            if prefix is not None:
                rest = PurePosixPath(name.removeprefix(prefix))
                roles[table_by_prefix[prefix]][name] = rest.stem.casefold() if rest.suffix else ""
        return (Entry((table, *roles[table]), key=roles[table]) for table in tables)

    @contextmanager
    def open(self, entry: Entry) -> Iterator[Recording]:
        table_bytes, _ = self.source.stamp(entry.file)
        limits.check_record("its table", table_bytes)
        data = self.source.read(entry.file)
        recording = Recording()
        if entry.file.lower().endswith(".parquet"):
            arrow.add_columns(recording, _read_parquet(data))
            columns = _pop_scalar_columns(recording)
        else:
            columns, recording.texts = csv_table.read(data)
        if columns:
            recording.numbers[TABLE] = np.stack(list(columns.values()), axis=1, dtype=np.float64)
            recording.labels[TABLE] = list(columns)
        for name, role in entry.key.items():
            if name.lower().endswith(VIDEO_SUFFIXES):
                recording.add_video(role or "video", self.source, name)
            elif role in ("", TASK):
                recording.texts[TASK] = csv_table.decode(self.source.read(name)).strip()
        yield recording


def _tables_by_prefix(tables: list[str]) -> dict[str, str]:
    """Map each start of a path that ties a file to a table, to that table."""
    tables_in_folder = defaultdict(list)
    for table in tables:
        tables_in_folder[beside(table, "")].append(table)
    by_prefix = {folder: names[0] for folder, names in tables_in_folder.items() if len(names) == 1}
    for table in tables:
        stem = os.path.splitext(table)[0]  # noqa: PTH122
        for separator in _SEPARATORS:
            by_prefix[stem + separator] = table
    return by_prefix


def _longest_prefix(name: str, table_by_prefix: dict[str, str]) -> str | None:
    for end in range(len(name), -1, -1):
        if name[:end] in table_by_prefix:
            return name[:end]
    return None


def _read_parquet(data: bytes) -> pa.Table:
    """Read a table, with its column names case-folded as those of a CSV file are."""
    file = pq.ParquetFile(pa.BufferReader(data))
    limits.check_length(file.metadata.num_rows, limits.MOST_SAMPLES)
    table = file.read(use_threads=False)
    return table.rename_columns([name.strip().casefold() for name in table.column_names])


def _pop_scalar_columns(recording: Recording) -> dict[str, np.ndarray]:
    """Remove the streams that have one number in a row, and return each as [rows]."""
    names = [name for name, values in recording.numbers.items() if values.shape[1] == 1]
    return {name: recording.numbers.pop(name)[:, 0] for name in names}
