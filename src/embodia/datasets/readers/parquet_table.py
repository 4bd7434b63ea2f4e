"""This module reads the Parquet table of one episode in a plain folder."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from embodia.datasets import limits
from embodia.datasets.episode import BadEpisode
from embodia.datasets.readers import arrow, cells
from embodia.datasets.readers.table_columns import Columns
from embodia.datasets.recording import Recording


def read(data: bytes, file: str) -> Recording:
    """Return the streams and texts of the table in the file called `file`."""
    table = _read_table(data)
    columns = Columns(file, place=lambda row: f"row {row}")
    recording = columns.recording
    for name, column in zip(table.column_names, table.columns, strict=True):
        if arrow.is_numeric(column.type):
            arrow.add_columns(recording, pa.table({name: column}))
            if name in recording.numbers and recording.numbers[name].shape[1] == 1:
                columns.add_numbers(name, recording.numbers.pop(name)[:, 0])
        elif arrow.is_text(getattr(column.type, "value_type", column.type)) and not pa.types.is_nested(
            column.type
        ):
            columns.add_text(name, [cells.tidy(text or "") for text in column.to_pylist()])
        elif pa.types.is_timestamp(column.type) or pa.types.is_duration(column.type):
            moments = column.to_numpy()
            columns.add_times(name, (moments - moments[0]) / np.timedelta64(1, "s"))
        else:
            recording.unusable[name] = f"its type, {column.type}, is not numbers, times or text"
    return columns.finish()


def _read_table(data: bytes) -> pa.Table:
    """Read a table, with its column names case-folded as those of a CSV file are."""
    file = pq.ParquetFile(pa.BufferReader(data))
    limits.check_length(file.metadata.num_rows, limits.MOST_SAMPLES)
    groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
    values = sum(group.column(index).num_values for group in groups for index in range(group.num_columns))
    limits.check_record("its table", values * np.float64().itemsize)
    table = file.read(use_threads=False)
    if not table.num_rows:
        raise BadEpisode("its table has no rows.")
    names = [name.strip().casefold() for name in table.column_names]
    if len(set(names)) < len(names):
        raise BadEpisode(f"its table has two columns called '{max(names, key=names.count)}'. Rename one.")
    return table.rename_columns(names)
