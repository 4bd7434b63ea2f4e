"""CSV as programs, spreadsheets and people save it."""

import codecs
import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from itertools import islice

import numpy as np

from embodia.datasets import limits
from embodia.datasets.episode import BadEpisode

_DELIMITERS = "\t;|,"  # on a tie the earlier wins, as a comma may be a decimal mark
_NUMBER = re.compile(
    r"[+-]?(\d[\d.,]*|[.,]\d+)(e[+-]?\d+)?|[+-]?(nan|inf|infinity)|true|false", re.IGNORECASE
)
_THOUSANDS = {mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+([^\d{mark}]\d*)?") for mark in ".,"}
_GROUPING_SPACE = re.compile(r"(?<=\d) (?=\d{3}\b)")
_WORDS = {"true": "1", "false": "0"}


def read(data: bytes) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The numeric columns, with NaN where a cell is no number, and the first text of each other column."""
    text = decode(data)
    delimiter = max(_DELIMITERS, key=lambda mark: sum(map(_numbers_in, islice(_rows(text, mark), 50))))
    rows = list(islice(_rows(text, delimiter), limits.MOST_SAMPLES + 1))
    limits.check_length(len(rows), limits.MOST_SAMPLES)
    header, body = _split(rows)
    columns = {name: [row[i] if i < len(row) else "" for row in body] for i, name in enumerate(header)}
    numeric = {
        name: cells for name, cells in columns.items() if _numbers_in(cells) > sum(map(bool, cells)) / 2
    }
    decimal = _decimal_mark([cell for cells in numeric.values() for cell in cells], delimiter)
    numbers = {name: _parse(cells, decimal) for name, cells in numeric.items()}
    return numbers, {
        name: next(filter(None, cells), "") for name, cells in columns.items() if name not in numeric
    }


def decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")  # Excel's, in western Windows


def _rows(text: str, delimiter: str) -> Iterator[list[str]]:
    for row in csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True):
        if any(cells := list(map(_tidy, row))):
            yield cells


def _tidy(cell: str) -> str:
    """A number in plain signs, however it was typeset. Any other text stays as it is."""
    cell = cell.strip().rstrip("\x1a")
    if cell.isascii() and " " not in cell:
        return cell
    plain = _GROUPING_SPACE.sub("", unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-"))
    return plain if _NUMBER.fullmatch(plain) else cell


def _numbers_in(cells: list[str]) -> int:
    return sum(_NUMBER.fullmatch(cell) is not None for cell in cells)


def _split(rows: list[list[str]]) -> tuple[list[str], list[list[str]]]:
    """The header is the fullest row above the numbers. A title may come before it, and units after."""
    usual = int(np.median([_numbers_in(row) for row in rows[:200] if _numbers_in(row)] or [0]))
    if not usual:
        raise BadEpisode("its table has no row of numbers.")
    filled = np.median([sum(map(bool, row)) for row in rows[:200] if _numbers_in(row)])
    start = next(
        i for i, row in enumerate(rows) if _numbers_in(row) > usual / 2 and sum(map(bool, row)) > filled / 2
    )
    header = max(rows[:start], key=lambda row: sum(map(bool, row)), default=[""] * len(rows[start]))
    body = [row for row in rows[start:] if row != header]  # files that were joined repeat it
    if wide := next((row for row in body if any(row[len(header) :])), None):
        raise BadEpisode(
            f"a row of its table has {len(wide)} cells, and the header {len(header)}: {wide[:4]}."
        )
    names = [" ".join(name.lstrip("#").split()).casefold() or f"column_{i}" for i, name in enumerate(header)]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise BadEpisode(f"its table has two columns called '{twice}'. Rename one.")
    return names, body


def _decimal_mark(cells: list[str], delimiter: str) -> str:
    """The one that some cell proves: 1,234 may be either a fraction or a thousand, but 0,25 is a fraction."""
    marked = [cell for cell in cells if "," in cell and _NUMBER.fullmatch(cell)]
    if not marked:
        return "."
    if any(not _THOUSANDS[","].fullmatch(cell) for cell in marked):
        return ","
    if any("." in cell and not _THOUSANDS["."].fullmatch(cell) for cell in cells):
        return "."
    if delimiter == ";":
        return ","
    raise BadEpisode(
        f"'{marked[0]}' in its table may be a fraction or thousands. Save it with decimal points."
    )


def _parse(cells: list[str], decimal: str) -> np.ndarray:
    grouping = "," if decimal == "." else "."
    # Under decimal commas, points mark thousands only in a column that has no plain 0.25.
    grouped = all(_THOUSANDS[grouping].fullmatch(cell) for cell in cells if grouping in cell)

    def number(cell: str) -> float:
        cell = cell.replace(grouping, "") if grouped else cell
        try:
            return float(_WORDS.get(cell.lower(), cell.replace(decimal, ".")))
        except ValueError:
            return np.nan

    return np.array([number(cell) for cell in cells])
