"""This module reads CSV tables as programs, spreadsheets and people save them.

The delimiter, the header row and the decimal mark are all worked out from the content.
"""

import csv
import io
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from embodia.datasets import limits, plain_text
from embodia.datasets.episode import BadEpisode
from embodia.datasets.readers import cells
from embodia.datasets.readers.table_columns import Columns, column_names
from embodia.datasets.recording import Recording

DELIMITERS = "\t;|,"  # on a tie the earlier wins, as a comma may be a decimal mark
OPEN_QUOTE = "has a quotation mark that is never closed. Remove it"

_ROWS_TO_FIND_DELIMITER = 50
_ROWS_TO_FIND_HEADER = 200
_CELLS_SHOWN = 4
_SUMMARIES = ("total", "sum", "mean", "average", "min", "max")


class Row(NamedTuple):
    """A row holds the cells of one record of a table, which quotes may spread over several lines."""

    line: int  # the line on which the row starts, counted from 1
    cells: list[str]


def read(data: bytes, file: str) -> Recording:
    """Return the streams and texts of the table in the file called `file`.

    A column is numeric if most of its filled cells are numbers. Its other cells become NaN.
    """
    # Numbers read the same in every encoding, so a degree sign in a title need not cost the episode.
    text = plain_text.decode(data, file, errors="replace")
    delimiter = _find_delimiter(text)
    header, body, skipped = _split_rows(all_rows(text, delimiter))
    limits.check_record("its table", len(header) * len(body) * np.float64().itemsize)

    written = {}
    for index, name in enumerate(column_names(header)):
        column = [row.cells[index] if index < len(row.cells) else "" for row in body]
        written[name] = cells.with_minus_signs(column)
    numeric = {name: column for name, column in written.items() if cells.is_numeric(column)}
    numbers = cells.parse_numbers(numeric, usual_mark="," if delimiter == ";" else None)
    columns = Columns(file, place=lambda row: f"line {body[row].line}")
    if skipped:
        note = f"Lines of the table that are no steps are skipped, such as {skipped[0].cells[:_CELLS_SHOWN]}."
        columns.recording.notes.append(note)
    for name, column in written.items():
        if name in numbers:
            columns.add_numbers(name, numbers[name], column)
        else:
            columns.add_text(name, column)
    return columns.finish()


def _find_delimiter(text: str) -> str:
    """Return the delimiter that splits the first rows into the most numbers."""

    def count_values(delimiter: str) -> int:
        first_rows = islice(each_row(text, delimiter), _ROWS_TO_FIND_DELIMITER)
        return sum(cells.count_values(row.cells) for row in first_rows)

    return max(DELIMITERS, key=count_values)


def all_rows(text: str, delimiter: str) -> list[Row]:
    """Return the rows that `each_row` yields. Refuse too many, and a last one that a stray quote began."""
    rows = list(islice(each_row(text, delimiter), limits.MOST_SAMPLES + 1))
    limits.check_length(len(rows), limits.MOST_SAMPLES)
    if rows and "\n" in rows[-1].cells[-1] and not text.rstrip().endswith('"'):
        raise BadEpisode(f"line {rows[-1].line} of its table {OPEN_QUOTE}.")
    return rows


def each_row(text: str, delimiter: str) -> Iterator[Row]:
    """Yield each row that is not blank, with its cells tidied."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for row in reader:
            tidied = list(map(cells.tidy, row))
            if any(tidied):
                yield Row(line, tidied)
            line = reader.line_num + 1
    except csv.Error as error:  # a cell is over the parser's limit
        raise BadEpisode(f"line {line} of its table is far too long, or {OPEN_QUOTE}.") from error


def _split_rows(rows: list[Row]) -> tuple[list[str], list[Row], list[Row]]:
    """Return the header, the rows of data, and the footers and sparse first rows that are left out.

    The header is the fullest row above the data, because a title may come before it and units after it.
    """
    start = _find_first_data_row([row.cells for row in rows[:_ROWS_TO_FIND_HEADER]])
    no_header = Row(0, [""] * len(rows[start].cells))
    header_line, header = max(rows[:start], key=lambda row: cells.count_filled(row.cells), default=no_header)
    body: list[Row] = []
    skipped: list[Row] = []
    for row in rows[:start]:
        values = cells.count_values(row.cells)
        if row.line > header_line and values:
            # A row that is full, and half of it numbers, is a step with a stray cell.
            is_step = cells.count_filled(header) <= min(2 * values, cells.count_filled(row.cells))
            (body if is_step else skipped).append(row)
    body += [row for row in rows[start:] if row.cells != header]  # files that were joined repeat the header
    while len(body) > 1 and _is_footer(body[-1].cells):
        skipped.append(body.pop())
    for row in body:
        refuse_extra_cells(row, header)
    return header, body, skipped


def refuse_extra_cells(row: Row, header: list[str]) -> None:
    """Refuse a row that runs past the header, as its cells may then stand under the wrong names."""
    if any(row.cells[len(header) :]):
        raise BadEpisode(
            f"line {row.line} of its table has {len(row.cells)} cells, and the header {len(header)}: "
            f"{row.cells[:_CELLS_SHOWN]}. Put a cell that holds the delimiter in quotes."
        )


def is_summary(row: list[str]) -> bool:
    """Tell whether a row starts as a spreadsheet's summary does, with a word such as "Total"."""
    return next(filter(None, row)).casefold().removesuffix(":") in _SUMMARIES


def _is_footer(row: list[str]) -> bool:
    """Tell whether a row at the end of a table is a spreadsheet's summary, or only words."""
    return is_summary(row) or not cells.count_values(row)


def _find_first_data_row(rows: list[list[str]]) -> int:
    """Return the index of the first row that has over half the usual count of values and of filled cells."""
    counts = np.array([(cells.count_values(row), cells.count_filled(row)) for row in rows]).reshape(-1, 2)
    with_values = counts[counts[:, 0] > 0]
    if not len(with_values):
        raise BadEpisode("its table has no row of numbers. Save it as CSV, with commas between the cells.")
    usual_counts = np.median(with_values, axis=0)
    return int((counts > usual_counts / 2).all(axis=1).argmax())
