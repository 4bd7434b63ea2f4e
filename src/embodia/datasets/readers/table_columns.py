"""This module adds the columns of a CSV or Parquet table to a recording, each as what its cells hold."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from embodia.datasets.episode import BadEpisode
from embodia.datasets.plain_text import NOT_UTF8, UNDECODED
from embodia.datasets.readers import cells
from embodia.datasets.recording import TASK, Recording

TABLE = "table"  # the stream that holds the columns with one number in a cell
_CELL_SHOWN = 40  # characters


def column_name(cell: str) -> str:
    """Return a cell of a header in one case and spacing."""
    return " ".join(cell.lstrip("#").split()).casefold()


def column_names(header: list[str]) -> list[str]:
    """Return a header's names in one case and spacing. A column without a name is called by its index."""
    names: dict[str, None] = {}
    for index, cell in enumerate(header):
        name = column_name(cell) or f"column_{index}"
        if name in names:
            raise BadEpisode(f"its table has two columns called '{name}'. Rename one.")
        names[name] = None
    return list(names)


@dataclass
class Columns:
    """This class sorts a table's columns into the stream `TABLE`, streams of their own, and texts."""

    file: str
    place: Callable[[int], str]  # says where a row is in the file, such as "line 7"
    recording: Recording = field(default_factory=Recording)
    _numbers: dict[str, np.ndarray] = field(default_factory=dict)
    _times: dict[str, np.ndarray] = field(default_factory=dict)

    def add_numbers(self, name: str, values: np.ndarray, written: list[str] | None = None) -> None:
        """Add a column of numbers, [rows]. `written` holds the cells that they were parsed from, if any."""
        self._numbers[name] = values
        if written is None:
            return
        bad_rows = np.flatnonzero(~np.isfinite(values))
        if len(bad_rows):
            self._flaw(name, f"{self._quote(written, bad_rows[0])}, which is no number")
        if any(written[row].lower() not in ("", "nan", "inf", "-inf") for row in bad_rows):
            self.recording.notes.append(f"The cells of the column '{name}' that are no numbers become NaN.")

    def add_times(self, name: str, seconds: np.ndarray) -> None:
        """Add a column of dates or times, [rows], in seconds."""
        self._times[name] = seconds
        self.recording.in_seconds.add((TABLE, name))
        if 2 * len(np.unique(seconds)) <= len(seconds):
            self._flaw(name, "its times repeat. Save them with fractions of a second")

    def add_text(self, name: str, written: list[str]) -> None:
        """Add a column that holds no plain numbers: as times or lists if most cells are, or else as text."""
        half = cells.count_filled(written) / 2
        seconds = cells.parse_times(written)
        lists = list(map(cells.list_items, written))
        if np.isfinite(seconds).sum() > half:
            self.add_times(name, seconds)
            bad_rows = np.flatnonzero(np.isnan(seconds))
            if len(bad_rows):
                self._flaw(name, f"{self._quote(written, bad_rows[0])}, which is no time")
        elif sum(map(bool, lists)) > half:
            self._add_lists(name, lists, written)
        else:
            self._add_words(name, written)

    def finish(self) -> Recording:
        """Return the recording, with all columns of numbers and of times in the stream `TABLE`."""
        # Times come last, so that a card's `start` counts only the columns that are written as numbers.
        columns = self._numbers | self._times
        if columns:
            self.recording.numbers[TABLE] = np.stack(list(columns.values()), axis=1, dtype=np.float64)
            self.recording.labels[TABLE] = list(columns)
        if any(UNDECODED in name for name in [*columns, *self.recording.numbers]):
            self.recording.notes.append(f"A column's name is garbled, as its table {NOT_UTF8}.")
        return self.recording

    def _add_lists(self, name: str, lists: list[list[float]], written: list[str]) -> None:
        lengths = np.array([len(items) for items in lists])
        usual_length = np.bincount(lengths[lengths > 0]).argmax()
        odd_rows = np.flatnonzero(lengths != usual_length)
        if len(odd_rows):
            quote = self._quote(written, odd_rows[0])
            self.recording.unusable[name] = f"{quote}, which is no list of {usual_length} numbers"
        else:
            self.recording.add_numbers(name, np.array(lists))
        self._flaw(name, f"{self._quote(written, 0)}, a list. Give `source: {name}` and a `size` instead")

    def _add_words(self, name: str, written: list[str]) -> None:
        if UNDECODED not in next(filter(None, written), ""):
            self.recording.add_text(name, written)
        elif name == TASK:
            raise BadEpisode(f"{self.file} {NOT_UTF8}.")
        else:
            self.recording.unusable[name] = f"its table {NOT_UTF8}"
        word_row = next((row for row, cell in enumerate(written) if cell and not cells.is_numeric([cell])), 0)
        self._flaw(name, f"it is text, and not numbers or ISO times: {self._quote(written, word_row)}")

    def _flaw(self, name: str, flaw: str) -> None:
        self.recording.column_flaws[TABLE, name] = flaw

    def _quote(self, written: list[str], row: int) -> str:
        cell = written[row][:_CELL_SHOWN]
        return f"{self.place(row)} holds {repr(cell) if cell else 'an empty cell'}"
