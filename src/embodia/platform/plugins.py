"""Readers, simulators and policies by name, from the entry-point groups `embodia.<group>`."""

from functools import cache
from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec
from typing import Any

from embodia.errors import InputError, unknown_name

_SINGULAR = {
    "readers": "format",
    "simulators": "simulator",
    "policies": "policy type",
    "objectives": "objective",
}


@cache
def available(group: str) -> dict[str, EntryPoint]:
    return {
        point.name: point for point in sorted(entry_points(group=f"embodia.{group}"), key=lambda p: p.name)
    }


def load(group: str, name: str) -> Any:
    if name not in available(group):
        raise unknown_name(_SINGULAR[group], name, available(group))
    return available(group)[name].load()


def require_extra(extra: str, module: str, needed_by: str) -> None:
    """Refuses to go on without a top-level module that one of our extras installs."""
    if find_spec(module) is None:
        raise InputError(
            f"{needed_by} needs Embodia's extra `{extra}`, which is not installed ({module} is missing). "
            f"Install Embodia again with [{extra}] after its wheel or folder, as in: pip install '.[{extra}]'"
        )
