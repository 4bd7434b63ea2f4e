"""This module sets up the tables in which commands print scores."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table


def result_console(as_json: bool) -> "Console":
    """Return the console for tables. They are the command's result, so they go to stdout unless JSON does."""
    from rich.console import Console

    return Console(stderr=as_json, markup=False, highlight=False, emoji=False)


def new_table(name_title: str, *value_titles: str) -> "Table":
    """Return an empty table with a column of names, which may wrap, and then right-aligned values."""
    from rich import box
    from rich.table import Column, Table

    value_columns = [Column(title, justify="right") for title in value_titles]
    return Table(Column(name_title, overflow="fold"), *value_columns, box=box.SIMPLE_HEAD)
