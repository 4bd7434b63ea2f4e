"""Readers, simulators and policies by name, from the entry-point groups `embodia.<group>`."""

from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from embodia.errors import unknown_name

_SINGULAR = {"readers": "format", "simulators": "simulator", "policies": "policy type"}


@cache
def available(group: str) -> dict[str, EntryPoint]:
    return {
        point.name: point for point in sorted(entry_points(group=f"embodia.{group}"), key=lambda p: p.name)
    }


def load(group: str, name: str) -> Any:
    if name not in available(group):
        raise unknown_name(_SINGULAR[group], name, available(group))
    return available(group)[name].load()
