"""This module reads the cells of a table's column as numbers, as lists of numbers, or as times."""

import re
import unicodedata
from collections.abc import Iterable
from datetime import UTC, datetime

import numpy as np

from embodia.datasets.episode import BadEpisode

_DOS_END_OF_FILE = "\x1a"
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\u2060"))  # zero-width spaces and marks
_UNSIGNED = r"(?:\d[\d.,]*|[.,]\d+)"
_NUMBER = re.compile(rf"[+-]?{_UNSIGNED}(e[+-]?\d+)?|[+-]?(nan|inf|infinity)|true|false", re.IGNORECASE)
_TRAILING_MINUS = re.compile(rf"({_UNSIGNED})-")
_IN_PARENTHESES = re.compile(rf"\(({_UNSIGNED})\)")  # an accountant's negative number
# Each pattern matches a number whose thousands could be grouped by that mark, as 1,234.5 is by the comma.
_THOUSANDS = {mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+([^\d{mark}]\d*)?") for mark in ".,"}
_GROUPING = re.compile(r"(?<=\d)[ '\N{RIGHT SINGLE QUOTATION MARK}](?=\d{3}\b)")
_BOOLEANS = {"true": "1", "false": "0"}
_LIST = re.compile(r"\[([^][]*)\]|\(([^()]*,\s[^()]*)\)")  # as Python, JSON and NumPy print one
_TIME = re.compile(
    r"(?:(?P<day>[\d./-]{6,10}|\d\d? \w{3,9} \d{4}|\d+ days)[T _])?"
    r"(?P<hour>\d{1,2})(?P<rest>:\d\d:\d\d(?:[.,]\d+)? ?(?:Z|[+-]\d\d:?\d\d)?)"
)
_ANY_DAY = "2000-01-01"
_SECONDS_A_DAY = 24 * 60 * 60


def tidy(cell: str) -> str:
    """Strip a cell, and write a number in plain characters however it was typeset."""
    cell = cell.strip().rstrip(_DOS_END_OF_FILE)
    if cell.isascii() and " " not in cell and "'" not in cell and not cell.endswith("-"):
        return cell
    cell = cell.translate(_INVISIBLE).strip()
    plain = unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-")
    plain = _GROUPING.sub("", plain).removeprefix("'")  # an apostrophe makes Excel keep a cell as typed
    if _TRAILING_MINUS.fullmatch(plain):
        plain = f"-{plain[:-1]}"
    return plain if _NUMBER.fullmatch(plain) else cell


def count_filled(cells: list[str]) -> int:
    """Count the cells that are not empty."""
    return len(cells) - cells.count("")


def count_values(cells: Iterable[str]) -> int:
    """Count the numbers and times in some cells. A list counts for each number in it."""
    return sum(
        1
        if _NUMBER.fullmatch(cell) or _IN_PARENTHESES.fullmatch(cell) or _TIME.fullmatch(cell)
        else len(list_items(cell))
        for cell in cells
    )


def is_numeric(cells: list[str]) -> bool:
    """Tell whether most of a column's filled cells are numbers."""
    return sum(1 for cell in cells if _NUMBER.fullmatch(cell)) > count_filled(cells) / 2


def with_minus_signs(cells: list[str]) -> list[str]:
    """Rewrite (1.5) as -1.5, if the column has plain numbers too and none of them is negative."""
    if not any(cell.startswith("(") for cell in cells) or any(cell.startswith("-") for cell in cells):
        return cells
    if not any(map(_NUMBER.fullmatch, cells)):
        return cells
    return [f"-{cell[1:-1]}" if _IN_PARENTHESES.fullmatch(cell) else cell for cell in cells]


def parse_numbers(columns: dict[str, list[str]], usual_mark: str | None) -> dict[str, np.ndarray]:
    """Return each column as float64, with NaN for each cell that is no number.

    The decimal mark is the one that some cell proves: 1,234 is ambiguous, but 0,25 can only be a fraction.
    Without a proof it is `usual_mark`, and if that is None, an ambiguous cell raises `BadEpisode`.
    """
    all_cells = [cell for cells in columns.values() for cell in cells]
    with_comma = [cell for cell in all_cells if "," in cell and _NUMBER.fullmatch(cell)]
    has_points = _proves(".", all_cells)
    if _proves(",", with_comma):
        mark = ","
    elif has_points or not with_comma:
        mark = "."
    elif usual_mark:
        mark = usual_mark
    else:
        raise BadEpisode(
            f"'{with_comma[0]}' in its table may be a fraction or thousands. Save it with decimal points."
        )
    numbers = {}
    for name, cells in columns.items():
        # One cell that was typed with a comma must not turn 1.125 in another column into a thousand.
        keeps_points = has_points and not any("," in cell for cell in cells)
        numbers[name] = _parse_column(cells, "." if keeps_points else mark)
    return numbers


def _proves(mark: str, cells: list[str]) -> bool:
    """Tell whether some number holds `mark` where it cannot group thousands."""
    return any(
        mark in cell and _NUMBER.fullmatch(cell) and not _THOUSANDS[mark].fullmatch(cell) for cell in cells
    )


def _parse_column(cells: list[str], decimal_mark: str) -> np.ndarray:
    thousands_mark = "," if decimal_mark == "." else "."
    # Under decimal commas, points mark thousands only in a column that has no plain 0.25.
    is_grouped = not _proves(thousands_mark, cells)

    def parse(cell: str) -> float:
        if is_grouped:
            cell = cell.replace(thousands_mark, "")
        try:
            return float(_BOOLEANS.get(cell.lower(), cell.replace(decimal_mark, ".")))
        except ValueError:
            return np.nan

    return np.array([parse(cell) for cell in cells])


def list_items(cell: str) -> list[float]:
    """Return the numbers of a cell such as [0.1, 0.2], or none if it is no such list."""
    if not _LIST.fullmatch(cell):
        return []
    inside = cell[1:-1]
    try:
        return [float(item) for item in inside.split("," if "," in inside else None)]
    except ValueError:
        return []


def parse_times(cells: list[str]) -> np.ndarray:
    """Return dates or times of day as seconds since the first, with NaN for each cell that is neither.

    A date such as 04/03/2026 may have its day or its month first, so only an ISO date may change.
    """
    matches = [_TIME.fullmatch(cell) for cell in cells]
    days = {match["day"] for match in matches if match}
    moments = [
        _moment(match, match["day"] if len(days) > 1 else _ANY_DAY) if match else None for match in matches
    ]
    first = next(filter(None, moments), None)
    seconds = np.array(
        [(moment - first).total_seconds() if moment and first else np.nan for moment in moments]
    )
    if days == {None}:  # a time of day starts again at midnight
        is_time = np.isfinite(seconds)
        seconds[is_time] = np.unwrap(seconds[is_time], period=_SECONDS_A_DAY)
    return seconds


def _moment(match: re.Match[str], day: str | None) -> datetime | None:
    clock = match["hour"].zfill(2) + match["rest"].replace(" ", "")
    try:
        moment = datetime.fromisoformat(f"{day}T{clock}")
    except ValueError:
        return None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
