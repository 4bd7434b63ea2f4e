"""Columns of Parquet files as arrays."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embodia.datasets.recording import Recording


def is_numeric(kind: pa.DataType) -> bool:
    while hasattr(kind := getattr(kind, "storage_type", kind), "value_type"):
        kind = kind.value_type
    return pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind)


def is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def add_columns(recording: Recording, table: pa.Table) -> None:
    """Numbers and texts. Binary columns are left alone: some hold pickles."""
    for name, column in zip(table.column_names, table.columns, strict=True):
        if is_text(column.type):
            recording.texts[name] = next((text for text in column.to_pylist() if text), "")
        elif is_numeric(column.type):
            if (values := _rows(column.combine_chunks())) is None:
                recording.unusable[name] = "its rows differ in length"
            else:
                recording.add_numbers(name, values)


def _rows(column: Any) -> np.ndarray | None:
    rows = len(column)
    while hasattr((column := getattr(column, "storage", column)).type, "value_type"):
        if pa.types.is_dictionary(column.type):
            column = column.dictionary_decode()
        elif column.null_count or len(pc.unique(pc.list_value_length(column))) > 1:
            return None
        else:
            column = column.flatten()
    column = column.cast(pa.float64(), safe=False) if column.null_count else column
    return column.to_numpy(zero_copy_only=False).reshape(rows, len(column) // max(rows, 1))
