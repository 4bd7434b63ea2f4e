"""This module reads CSV tables as programs, spreadsheets and people save them.

The encoding, the delimiter, the header row and the decimal mark are all worked out from the content.
"""

import codecs
import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from itertools import chain, islice

import numpy as np

from embodia.datasets import limits
from embodia.datasets.episode import BadEpisode

_DELIMITERS = "\t;|,"  # on a tie the earlier wins, as a comma may be a decimal mark
_ROWS_TO_FIND_DELIMITER = 50
_ROWS_TO_FIND_HEADER = 200
_DOS_END_OF_FILE = "\x1a"
_NUMBER = re.compile(
    r"[+-]?(\d[\d.,]*|[.,]\d+)(e[+-]?\d+)?|[+-]?(nan|inf|infinity)|true|false", re.IGNORECASE
)
# Each pattern matches a number whose thousands could be grouped by that mark, as 1,234.5 is by the comma.
_THOUSANDS = {mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+([^\d{mark}]\d*)?") for mark in ".,"}
_GROUPING_SPACE = re.compile(r"(?<=\d) (?=\d{3}\b)")
_BOOLEANS = {"true": "1", "false": "0"}


def read(data: bytes) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Return a table's numeric columns, and the first text of each other column, by case-folded name.

    A column is numeric if most of its filled cells are numbers. Its other cells become NaN.
    """
    text = decode(data)
    delimiter = _find_delimiter(text)
    rows = list(islice(_rows(text, delimiter), limits.MOST_SAMPLES + 1))
    limits.check_length(len(rows), limits.MOST_SAMPLES)
    header, body = _split_header(rows)

    numeric_columns = {}
    texts = {}
    for index, name in enumerate(_column_names(header)):
        cells = [row[index] if index < len(row) else "" for row in body]
        if _count_numbers(cells) > _count_filled(cells) / 2:
            numeric_columns[name] = cells
        else:
            texts[name] = next(filter(None, cells), "")
    decimal_mark = _find_decimal_mark(list(chain.from_iterable(numeric_columns.values())), delimiter)
    numbers = {name: _parse_column(cells, decimal_mark) for name, cells in numeric_columns.items()}
    return numbers, texts


def decode(data: bytes) -> str:
    """Decode a text file that is in UTF-16 with a byte order mark, in UTF-8, or else in Windows-1252."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")  # what Excel writes on western Windows


def _find_delimiter(text: str) -> str:
    """Return the delimiter that splits the first rows into the most numbers."""

    def count_numbers(delimiter: str) -> int:
        first_rows = islice(_rows(text, delimiter), _ROWS_TO_FIND_DELIMITER)
        return sum(map(_count_numbers, first_rows))

    return max(_DELIMITERS, key=count_numbers)


def _rows(text: str, delimiter: str) -> Iterator[list[str]]:
    """Yield the tidied cells of each row that is not blank."""
    for row in csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True):
        cells = list(map(_tidy, row))
        if any(cells):
            yield cells


def _tidy(cell: str) -> str:
    """Strip a cell, and write a number in plain characters however it was typeset."""
    cell = cell.strip().rstrip(_DOS_END_OF_FILE)
    if cell.isascii() and " " not in cell:
        return cell
    plain = unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-")
    plain = _GROUPING_SPACE.sub("", plain)
    return plain if _NUMBER.fullmatch(plain) else cell


def _count_numbers(cells: list[str]) -> int:
    return sum(1 for cell in cells if _NUMBER.fullmatch(cell))


def _count_filled(cells: list[str]) -> int:
    return len(cells) - cells.count("")


def _split_header(rows: list[list[str]]) -> tuple[list[str], list[list[str]]]:
    """Return the header and the rows of data.

    The header is the fullest row above the data, because a title may come before it and units after it.
    """
    start = _find_first_data_row(rows)
    header = max(rows[:start], key=_count_filled, default=[""] * len(rows[start]))
    body = [row for row in rows[start:] if row != header]  # files that were joined repeat the header
    for row in body:
        if any(row[len(header) :]):
            raise BadEpisode(
                f"a row of its table has {len(row)} cells, and the header {len(header)}: {row[:4]}."
            )
    return header, body


def _find_first_data_row(rows: list[list[str]]) -> int:
    """Return the index of the first row that has over half the usual count of numbers and of filled cells."""
    numeric_rows = [row for row in rows[:_ROWS_TO_FIND_HEADER] if _count_numbers(row)]
    if not numeric_rows:
        raise BadEpisode("its table has no row of numbers.")
    usual_numbers = int(np.median([_count_numbers(row) for row in numeric_rows]))
    usual_filled = np.median([_count_filled(row) for row in numeric_rows])
    return next(
        index
        for index, row in enumerate(rows)
        if _count_numbers(row) > usual_numbers / 2 and _count_filled(row) > usual_filled / 2
    )


def _column_names(header: list[str]) -> list[str]:
    """Return the header's names in one case and spacing. A column without a name is called by its index."""
    names = []
    for index, cell in enumerate(header):
        name = " ".join(cell.lstrip("#").split()).casefold()
        names.append(name or f"column_{index}")
    for name in names:
        if names.count(name) > 1:
            raise BadEpisode(f"its table has two columns called '{name}'. Rename one.")
    return names


def _find_decimal_mark(cells: list[str], delimiter: str) -> str:
    """Return the decimal mark that some cell proves: 1,234 is ambiguous, but 0,25 can only be a fraction."""
    with_comma = [cell for cell in cells if "," in cell and _NUMBER.fullmatch(cell)]
    if not with_comma:
        return "."
    if any(not _THOUSANDS[","].fullmatch(cell) for cell in with_comma):
        return ","
    if any("." in cell and not _THOUSANDS["."].fullmatch(cell) for cell in cells):
        return "."
    if delimiter == ";":
        return ","
    raise BadEpisode(
        f"'{with_comma[0]}' in its table may be a fraction or thousands. Save it with decimal points."
    )


def _parse_column(cells: list[str], decimal_mark: str) -> np.ndarray:
    """Return the cells as float64, with NaN for each that is no number."""
    thousands_mark = "," if decimal_mark == "." else "."
    # Under decimal commas, points mark thousands only in a column that has no plain 0.25.
    is_grouped = all(_THOUSANDS[thousands_mark].fullmatch(cell) for cell in cells if thousands_mark in cell)

    def parse(cell: str) -> float:
        if is_grouped:
            cell = cell.replace(thousands_mark, "")
        try:
            return float(_BOOLEANS.get(cell.lower(), cell.replace(decimal_mark, ".")))
        except ValueError:
            return np.nan

    return np.array([parse(cell) for cell in cells])
