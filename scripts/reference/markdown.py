"""This module writes Markdown that GitHub and MkDocs show alike."""

import html
import re
import textwrap
from collections.abc import Callable, Iterable, Sequence

_WIDTH = 120


def anchor(title: str) -> str:
    """Return the anchor that GitHub gives a heading. mkdocs.yml chooses the same rule."""
    return re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")


def outside_code(text: str, change: Callable[[str], str]) -> str:
    """Apply `change` to those stretches of `text` that are not in backticks."""
    return "".join(piece if piece.startswith("`") else change(piece) for piece in re.split("(`[^`]*`)", text))


def escaped(text: str) -> str:
    """Keep the characters of a docstring that Markdown would take for a tag or for emphasis."""
    return outside_code(text, lambda piece: piece.replace("<", "&lt;").replace("*", r"\*"))


def paragraph(text: str) -> str:
    """Wrap a paragraph as the written pages are, but never within a link or a piece of code."""
    protected = re.sub(r"`[^`]*`|\[[^]]*\]\(", lambda found: found[0].replace(" ", "\0"), one_line(text))
    return textwrap.fill(protected, _WIDTH, break_long_words=False, break_on_hyphens=False).replace("\0", " ")


def one_line(text: str) -> str:
    """Join the lines of a text."""
    return " ".join(text.split())


def listed(words: Sequence[str], conjunction: str = "and") -> str:
    """Join words as a sentence does, as in "a, b and c"."""
    *others, last = words
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def fenced(language: str, text: str) -> str:
    """Return a block of code."""
    return f"```{language}\n{text}\n```"


def table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a table, or nothing if there are no rows."""
    lines = ["| " + " | ".join(map(_cell, row)) + " |" for row in rows]
    return "\n".join([f"| {' | '.join(titles)} |", "|---" * len(titles) + "|", *lines]) if lines else ""


def _cell(text: str) -> str:
    """Keep a bar from ending the cell. Within backticks, GitHub and MkDocs agree on no way to escape it."""

    def as_html(code: re.Match[str]) -> str:
        return f"<code>{html.escape(code[1], quote=False)}</code>" if "|" in code[1] else code[0]

    return re.sub("`([^`]*)`", as_html, one_line(text)).replace("|", "&#124;")
