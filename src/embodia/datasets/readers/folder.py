"""A plain folder: for each episode one CSV or Parquet table, and a video from each camera."""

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
_TABLES = (".csv", ".tsv", ".parquet")
VIDEOS = (".mp4", ".mov", ".mkv", ".webm", ".avi")
_SEPARATORS = "_-. /"


class FolderReader(Reader):
    @staticmethod
    def recognises(source: Source) -> bool:
        return bool(source.ending(*_TABLES))

    def episodes(self) -> Iterator[Entry]:
        """A file belongs to the table whose name its own starts with, or else to the only table above it."""
        tables = self.source.ending(*_TABLES)
        in_folder = defaultdict(list)
        for table in tables:
            in_folder[beside(table, "")].append(table)
        owners = {folder: only[0] for folder, only in in_folder.items() if len(only) == 1}
        owners |= {os.path.splitext(table)[0] + mark: table for table in tables for mark in _SEPARATORS}  # noqa: PTH122
        belonging: dict[str, dict[str, str]] = defaultdict(dict)
        for name in self.source.ending(*VIDEOS, ".txt"):
            prefix = next((name[:end] for end in range(len(name), -1, -1) if name[:end] in owners), None)
            if prefix is not None:
                rest = PurePosixPath(name[len(prefix) :])
                belonging[owners[prefix]][name] = rest.stem.casefold() if rest.suffix else ""
        return (Entry((table, *belonging[table]), key=belonging[table]) for table in tables)

    @contextmanager
    def open(self, entry: Entry) -> Iterator[Recording]:
        limits.check_record("its table", self.source.stamp(entry.file)[0])
        data, recording = self.source.read(entry.file), Recording()
        if entry.file.lower().endswith(".parquet"):
            file = pq.ParquetFile(pa.BufferReader(data))
            limits.check_length(file.metadata.num_rows, limits.MOST_SAMPLES)
            table = file.read(use_threads=False)
            arrow.add_columns(
                recording, table.rename_columns([n.strip().casefold() for n in table.column_names])
            )
            single = [name for name, values in recording.numbers.items() if values.shape[1] == 1]
            columns = {name: recording.numbers.pop(name)[:, 0] for name in single}
        else:
            columns, recording.texts = csv_table.read(data)
        if columns:
            recording.numbers[TABLE] = np.stack(list(columns.values()), axis=1, dtype=np.float64)
            recording.labels[TABLE] = list(columns)
        for name, role in entry.key.items():
            if name.lower().endswith(VIDEOS):
                recording.add_video(role or "video", self.source, name)
            elif role in ("", TASK):
                recording.texts[TASK] = csv_table.decode(self.source.read(name)).strip()
        yield recording
