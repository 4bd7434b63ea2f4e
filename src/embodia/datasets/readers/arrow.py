"""This module reads Parquet files with Arrow, and turns their columns into a recording's streams."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from embodia.datasets.recording import Recording
from embodia.platform.storage import Source

_READ_BUFFER_BYTES = 1 << 16


@contextmanager
def open_parquet(
    source: Source, name: str, footer: pq.FileMetaData | None = None
) -> Iterator[pq.ParquetFile]:
    """Open a Parquet file so that it is read page by page, and not a row group's whole column at once.

    A page is the least that Arrow reads. It holds one about three times over, and writers put up to 1,024
    pictures in a page. Giving the `footer` of an earlier opening spares reading it again.
    """
    with (
        source.open(name) as stream,
        pq.ParquetFile(stream, metadata=footer, buffer_size=_READ_BUFFER_BYTES, pre_buffer=False) as file,
    ):
        yield file


def leaf_paths(file: pq.ParquetFile) -> list[str]:
    """Return the paths of the stored columns. A struct has one for each field, such as `image.bytes`."""
    return [file.schema.column(index).path for index in range(file.metadata.num_columns)]


def read_column(file: pq.ParquetFile, row_group: int, leaf_path: str) -> list[Any]:
    """Return all the values of one stored column in one row group."""
    table = file.read_row_group(row_group, [leaf_path], use_threads=False)
    return _leaf_values(table.column(0))


def stream_column(file: pq.ParquetFile, row_group: int, leaf_path: str) -> Iterator[Any]:
    """Yield the values of one stored column in one row group, decoding one at a time as they may be large.

    Arrow keeps one batch size for a whole file, so do not read other batches from `file` meanwhile.
    """
    for batch in file.iter_batches(1, [row_group], [leaf_path], use_threads=False):
        yield from _leaf_values(batch.column(0))


def _leaf_values(column: Any) -> list[Any]:
    if pa.types.is_struct(column.type):
        column = column.flatten()[0]  # only the field that was asked for is there
    return column.to_pylist()


def is_numeric(dtype: pa.DataType) -> bool:
    """Tell whether a type holds numbers or booleans, perhaps in lists, a dictionary or an extension type."""
    dtype = getattr(dtype, "storage_type", dtype)
    if hasattr(dtype, "value_type"):
        return is_numeric(dtype.value_type)
    return pa.types.is_floating(dtype) or pa.types.is_integer(dtype) or pa.types.is_boolean(dtype)


def is_text(dtype: pa.DataType) -> bool:
    """Tell whether a type is one of Arrow's two plain string types."""
    return pa.types.is_string(dtype) or pa.types.is_large_string(dtype)


def add_columns(recording: Recording, table: pa.Table) -> None:
    """Add a table's numeric columns to a recording, and the first text of each text column.

    Binary columns are left alone, because some hold pickles.
    """
    for name, column in zip(table.column_names, table.columns, strict=True):
        if is_text(column.type):
            recording.texts[name] = next((text for text in column.to_pylist() if text), "")
        elif is_numeric(column.type):
            values = _to_matrix(column.combine_chunks())
            if values is None:
                recording.unusable[name] = "its rows differ in length"
            else:
                recording.add_numbers(name, values)


def _to_matrix(column: Any) -> np.ndarray | None:
    """Flatten a numeric column to [rows, width], or return None if its lists differ in length."""
    row_count = len(column)
    column = _without_extension(column)
    while hasattr(column.type, "value_type"):
        if pa.types.is_dictionary(column.type):
            column = column.dictionary_decode()
        elif column.null_count or len(pc.unique(pc.list_value_length(column))) > 1:
            return None
        else:
            column = column.flatten()
        column = _without_extension(column)
    if column.null_count:
        column = column.cast(pa.float64(), safe=False)  # so that a null becomes NaN
    width = len(column) // max(row_count, 1)
    return column.to_numpy(zero_copy_only=False).reshape(row_count, width)


def _without_extension(column: Any) -> Any:
    """Return the plain array behind an array of an extension type, and any other array as it is."""
    return getattr(column, "storage", column)
