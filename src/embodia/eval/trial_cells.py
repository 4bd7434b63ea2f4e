"""This module reads the cells of a table of trials, as people fill them in."""

import re
import unicodedata

from embodia.datasets.readers.table_columns import column_name

_SUCCESSES = (
    "1 100% true t yes y success s successful succeeded solved pass passed ok ✓ ✔ ✅ ☑ "
    "wahr vrai verdadero verdadeiro vero ja oui sí si 成功 是"
)
_FAILURES = (
    "0 0% false f no n failure fail failed unsuccessful unsolved ✗ ✘ ❌ "
    "falsch faux falso nein non não 失败 失敗 否"
)
# An "x" or a "-" is missing here, as people mean either outcome by the one, and also "not run" by the other.
OUTCOMES: dict[str, bool | None] = {
    **dict.fromkeys(_SUCCESSES.split(), True),
    **dict.fromkeys(_FAILURES.split(), False),
    **dict.fromkeys(("skipped", "void", "n/a", "not run"), None),  # such a row is no trial
}

_EMOJI_STYLE = "\N{VARIATION SELECTOR-16}"
_HINT = re.compile(r" ?(\([^()]*\)|\[[^][]*\]|[?:*])$")  # as in "Success (1/0)" and "Success?"
_WHOLE_NUMBER = re.compile(r"\+?0*(\d+)([.,](?!000$)0+)?([eE]\+0+)?")  # 1,000 may be a thousand
_SPACE_NOT_BETWEEN_DIGITS = re.compile(r"(?<!\d) | (?!\d)")
_MISSING = re.compile(
    r"|#N/A|#[A-Z/0]+[!?]|nan|NaN|NA|N/A|n/a|NULL"
)  # as spreadsheets, pandas and R write it
_FORMULA = re.compile(r"'*\s*[=+@-]")  # a spreadsheet would run a cell that starts so


def heading(cell: str) -> str:
    """Return the name of the column that a cell of the header stands for."""
    return _HINT.sub("", column_name(cell.removeprefix("'")))


def outcome_word(cell: str) -> str:
    """Return a cell in the form in which `OUTCOMES` would list it."""
    return plain_number(text(cell).casefold().removeprefix("'").removesuffix(_EMOJI_STYLE))


def text(cell: str) -> str:
    """Return the text in a cell with single spaces, and without the mark that `as_text` gave it."""
    is_marked = cell.startswith("'") and _FORMULA.match(cell)
    return " ".join(unicodedata.normalize("NFC", cell[1:] if is_marked else cell).split())


def is_missing(cell: str) -> bool:
    """Tell whether a cell is empty, or holds what a program writes in place of a value."""
    return bool(_MISSING.fullmatch(cell))


def as_text(value: str) -> str:
    """Return the cell that makes a spreadsheet show `value`, and not run it as a formula."""
    return f"'{value}" if _FORMULA.match(value) else value


def plain_number(value: str) -> str:
    """Write 01 and 1.0 as 1. Anything else stays, as 1.1 and 1.10 may well name two scenes."""
    number = _WHOLE_NUMBER.fullmatch(value)
    return number[1] if number else value


def without_case_and_spaces(name: str) -> str:
    """Return what two spellings of one name have in common. The scenes "1 12" and "11 2" stay apart."""
    return _SPACE_NOT_BETWEEN_DIGITS.sub("", name.casefold())
