"""This module reads a table of trials as people and spreadsheets save it, and writes one."""

import csv
import io
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from embodia.datasets import plain_text
from embodia.datasets.episode import BadEpisode
from embodia.datasets.readers import cells, csv_table
from embodia.datasets.readers.csv_table import Row
from embodia.errors import InputError
from embodia.eval import trial_cells
from embodia.eval.trial_cells import OUTCOMES
from embodia.eval.trials import Trial
from embodia.platform.storage.files import replacing

_REQUIRED = ("policy", "scene", "success")
_COLUMNS = (*_REQUIRED, "task")
_ROWS_TO_FIND_HEADER = 200
_CHARACTERS_SHOWN = 60
_LINES_NAMED = 5
_RULE = re.compile(r"[-=:+| ]+")  # the line under the header of a table in plain text
_COMMENT = re.compile(r"#(?!\d)")  # "#2" may be a name
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_HOW_TO_MARK = "Write 1 or 0, yes or no, or success or failure. Write skipped to leave the row out."


class _Entry(NamedTuple):
    row: Row
    cells: dict[str, str]  # by the name of the column


def read(data: bytes, file: str) -> tuple[list[Trial], list[str]]:
    """Return the trials in the table called `file`, and notes on what was left out or taken as the same."""
    # A remark in another encoding need not cost the table, so only the cells that are read are checked.
    text = plain_text.decode(data, file, errors="replace")
    notes: list[str] = []
    try:
        entries = _entries(text, notes)
        entries = _without_skipped(entries, notes)
        if not entries:
            raise BadEpisode("it has no trial under its header. Add a row for each.")
        names = {column: _names(entries, column, notes) for column in ("policy", "scene", "task")}
        trials = [
            Trial(success=_outcome(entry), **{column: own[index] for column, own in names.items()})
            for index, entry in enumerate(entries)
        ]
        _refuse_lookalikes(entries, trials)
    except BadEpisode as error:
        raise InputError(f"{file}: {error}") from error
    return trials, notes


def write(path: Path, trials: Sequence[Trial]) -> None:
    """Write trials as a table that `read` takes, and that is safe to open in a spreadsheet."""
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_STRINGS)  # so that no other delimiter splits a name either
    text.write(f"{','.join(_COLUMNS)},episode,taken_over\r\n")
    for trial in trials:
        policy, scene, task = map(trial_cells.as_text, (trial.policy, trial.scene, trial.task))
        writer.writerow([policy, scene, int(trial.success), task, trial.episode, int(trial.taken_over)])
    with replacing(path) as scratch:
        scratch.write_bytes(text.getvalue().encode(errors="backslashreplace"))  # a path may not be Unicode


def _find_delimiter(text: str) -> str:
    """Return the delimiter under which a row names all the columns that are needed."""
    nearest = Row(0, [])
    for delimiter in f"{csv_table.DELIMITERS} ":
        for row in islice(csv_table.each_row(text, delimiter), _ROWS_TO_FIND_HEADER):
            if not _missing_columns(row):
                return delimiter
            if len(_missing_columns(row)) < len(_missing_columns(nearest)):
                nearest = row
    needed = "A table of trials has the columns policy, scene and success, and a row for each trial."
    if not nearest.cells:
        raise BadEpisode(f"it has no header. {needed} Save it as CSV.")
    missing = " or ".join(_missing_columns(nearest))
    raise BadEpisode(
        f"the header in line {nearest.line}, {_quote(nearest)}, has no column {missing}. {needed}"
    )


def _missing_columns(row: Row) -> list[str]:
    headings = list(map(trial_cells.heading, row.cells))
    return [column for column in _REQUIRED if column not in headings]


def _entries(text: str, notes: list[str]) -> list[_Entry]:
    """Return the rows under the header, without remarks and a spreadsheet's summaries."""
    delimiter = _find_delimiter(text)
    header: list[str] = []
    entries = []
    left_out = []
    for row in csv_table.all_rows(text, delimiter):
        if not _missing_columns(row):  # tables that were joined repeat the header, perhaps in another order
            header = _headings(row)
        elif header and not _RULE.fullmatch("".join(row.cells)):
            entry = _Entry(row, dict(zip(header, row.cells, strict=False)))
            if _is_remark(row):
                left_out.append(entry)
                continue
            csv_table.refuse_extra_cells(row, header)
            _refuse_swallowed_rows(row, delimiter, header.index("success"))
            entries.append(entry)
    while entries and _ends_in_summary(entries):
        left_out.append(entries.pop())
    if left_out:
        notes.append(f"Rows that are no trials are left out: {_lines(left_out)}.")
    return entries


def _ends_in_summary(entries: Sequence[_Entry]) -> bool:
    """Tell whether the last row is a summary. A policy or a scene called "Max" would be in other rows too."""
    *earlier, last = (entry.row.cells for entry in entries)
    label = next(filter(None, last))
    return csv_table.is_summary(last) and not any(label in row for row in earlier)


def _is_remark(row: Row) -> bool:
    """Tell whether a row is a comment, or one cell of words. A trial with another delimiter is neither."""
    if _COMMENT.match(row.cells[0]) and not trial_cells.is_missing(row.cells[0]):
        return True
    pieces = re.split(f"[{csv_table.DELIMITERS}]", "".join(row.cells))
    has_outcome = any(trial_cells.outcome_word(piece) in OUTCOMES for piece in pieces)
    return cells.count_filled(row.cells) == 1 and not has_outcome


def _headings(row: Row) -> list[str]:
    headings = list(map(trial_cells.heading, row.cells))
    for column in _COLUMNS:
        if headings.count(column) > 1:
            raise BadEpisode(f"the header in line {row.line} has two columns called '{column}'. Rename one.")
    return headings


def _refuse_swallowed_rows(row: Row, delimiter: str, outcome_column: int) -> None:
    """Refuse a cell of several lines that holds trials, as the text between two stray quotes does."""
    for cell in row.cells:
        for line in cell.splitlines()[1:]:
            pieces = line.split(delimiter)
            if len(pieces) > outcome_column and trial_cells.outcome_word(pieces[outcome_column]) in OUTCOMES:
                raise BadEpisode(f"line {row.line} {csv_table.OPEN_QUOTE}.")


def _without_skipped(entries: Sequence[_Entry], notes: list[str]) -> list[_Entry]:
    skipped = {entry.row.line: entry for entry in entries if OUTCOMES.get(_word(entry), False) is None}
    if skipped:
        notes.append(f"Trials that are marked as skipped are left out: {_lines(list(skipped.values()))}.")
    return [entry for entry in entries if entry.row.line not in skipped]


def _word(entry: _Entry) -> str:
    return trial_cells.outcome_word(entry.cells.get("success", ""))


def _outcome(entry: _Entry) -> bool:
    outcome = OUTCOMES.get(_word(entry))
    if outcome is None:
        raise BadEpisode(f"{_place(entry, 'success')}, which is no clear success or failure. {_HOW_TO_MARK}")
    return outcome


def _names(entries: Sequence[_Entry], column: str, notes: list[str]) -> list[str]:
    """Return each entry's name in a column. Spellings that differ in case or spaces become one."""
    written = [trial_cells.text(entry.cells.get(column, "")) for entry in entries]
    if column not in _REQUIRED and not any(written):
        return written
    for entry, name in zip(entries, written, strict=True):
        if trial_cells.is_missing(name):
            raise BadEpisode(f"{_place(entry, column)}. Fill it in every row, also where cells were merged.")
        if _CONTROL_CHARACTER.search(name):
            raise BadEpisode(f"{_place(entry, column)}. Remove the characters that cannot be printed.")
        if plain_text.UNDECODED in name:
            raise BadEpisode(f"{_place(entry, column)}, so the file {plain_text.NOT_UTF8}.")
    if column == "scene":
        written = list(map(trial_cells.plain_number, written))
    spellings = defaultdict(list)
    for name, _ in Counter(written).most_common():
        spellings[trial_cells.without_case_and_spaces(name)].append(name)
    merged = [" = ".join(map(repr, names)) for names in spellings.values() if len(names) > 1]
    if merged:
        notes.append(f"These are taken as one {column}: {'; '.join(merged[:_LINES_NAMED])}.")
    return [spellings[trial_cells.without_case_and_spaces(name)][0] for name in written]


def _refuse_lookalikes(entries: Sequence[_Entry], trials: Sequence[Trial]) -> None:
    """Refuse two spellings of a policy in one scene, as they may just as well be two policies."""
    first_entries: dict[object, _Entry] = {}
    for entry, trial in zip(entries, trials, strict=True):
        first = first_entries.setdefault((trial.policy, trial.cluster), entry)
        if trial_cells.text(first.cells["policy"]) != trial_cells.text(entry.cells["policy"]):
            raise BadEpisode(
                f"{_place(first, 'policy')}, and {_place(entry, 'policy')}, for the same scene. Spell them "
                "alike if they are one policy, or else let the names differ in more than case and spaces."
            )


def _place(entry: _Entry, column: str) -> str:
    cell = entry.cells.get(column, "")[:_CHARACTERS_SHOWN]
    return f"line {entry.row.line} holds {repr(cell) if cell else 'an empty cell'} under '{column}'"


def _quote(row: Row) -> str:
    return repr(", ".join(row.cells)[:_CHARACTERS_SHOWN])


def _lines(entries: Sequence[_Entry]) -> str:
    numbers = sorted(entry.row.line for entry in entries)
    more = f" and {len(numbers) - _LINES_NAMED} more" if len(numbers) > _LINES_NAMED else ""
    return f"line{'s' if len(numbers) > 1 else ''} {', '.join(map(str, numbers[:_LINES_NAMED]))}{more}"
