"""This module reads docstrings and signatures from Embodia's source, without importing it."""

import inspect
import re
import textwrap
from functools import cache
from itertools import takewhile
from pathlib import Path

import griffe

import embodia

_SOURCES = Path(embodia.__file__).parents[1]


@cache
def _module(name: str) -> griffe.Module:
    """Parse one module. Loading the whole package would take several times as long."""
    path = _SOURCES.joinpath(*name.split("."))
    file = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    return griffe.visit(name, file, file.read_text())


@cache
def _lines(file: Path) -> list[str]:
    return file.read_text().splitlines()


def find(module: str, name: str) -> griffe.Object:
    """Return the definition of a name that `module` defines or imports."""
    member = _module(module).members[name]
    return find(*member.target_path.rsplit(".", 1)) if member.is_alias else member


def docstring(definition: griffe.Object) -> str:
    """Return a definition's docstring, which is empty if it has none."""
    return definition.docstring.value if definition.docstring else ""


def key_docstring(schema: type, key: str) -> str:
    """Return the docstring of a schema's key, from the nearest class that describes it."""
    for base in schema.__mro__:
        if key in inspect.get_annotations(base):
            text = docstring(find(base.__module__, base.__name__).members[key])
            if text:
                return text
    return ""


def code(definition: griffe.Object) -> list[str]:
    """Return the lines of a definition."""
    return _lines(definition.filepath)[definition.lineno - 1 : definition.endlineno]


def comment(attribute: griffe.Object) -> str:
    """Return the comment after an attribute, or else the one on the lines above it."""
    _, mark, after = code(attribute)[-1].partition("  # ")
    if mark:
        return after[0].upper() + after[1:] + "."
    lines_above = reversed(_lines(attribute.filepath)[: attribute.lineno - 1])
    comments = list(takewhile(lambda line: line.startswith("#"), map(str.strip, lines_above)))
    return " ".join(line.removeprefix("# ") for line in reversed(comments))


def signature(function: griffe.Object) -> str:
    """Return a function's signature as it is written."""
    found = re.search(r"^ *def .*?:(?=$| \.\.\.$|  #)", "\n".join(code(function)), re.DOTALL | re.MULTILINE)
    decorators = [f"@{kind}\n" for kind in ("classmethod", "staticmethod") if kind in function.labels]
    return "".join(decorators) + textwrap.dedent(found[0]).removesuffix(":")
