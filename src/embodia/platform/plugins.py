"""This module finds plug-ins, such as readers and simulators, in the entry-point groups `embodia.<group>`."""

from functools import cache
from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec
from typing import Any

from embodia.errors import Absent, unknown_name
from embodia.platform import progress

# An error calls one plug-in of each group by this noun.
_NOUNS = {
    "readers": "format",
    "simulators": "simulator",
    "policies": "policy type",
    "objectives": "objective",
}


@cache
def available(group: str) -> dict[str, EntryPoint]:
    """Return a group's installed plug-ins in the order of their names, without importing them."""
    points = sorted(entry_points(group=f"embodia.{group}"), key=lambda point: point.name)
    return {point.name: point for point in points}


def load(group: str, name: str) -> Any:
    """Import and return a plug-in, or raise `InputError` if its group has none of that name."""
    if name not in available(group):
        raise unknown_name(_NOUNS[group], name, available(group))
    return available(group)[name].load()


def require_extra(extra: str, module: str, needed_by: str) -> None:
    """Raise `Absent` if a top-level module that one of our extras installs is missing."""
    if find_spec(module) is None:
        raise Absent(
            f"{needed_by} needs Embodia's extra `{extra}`, which is not installed ({module} is missing). "
            f"Install Embodia again with [{extra}] after its wheel or folder, as in: pip install '.[{extra}]'"
        )


def load_all(group: str) -> dict[str, Any]:
    """Load a group's plug-ins by name. One that fails to import is left out, as the work may not need it."""
    loaded = {name: _try_to_load(entry_point) for name, entry_point in available(group).items()}
    return {name: plug_in for name, plug_in in loaded.items() if plug_in is not None}


@cache  # so that the warning comes once
def _try_to_load(entry_point: EntryPoint) -> Any:
    try:
        return entry_point.load()
    except Exception as error:
        progress.say(
            f"warning: The plug-in {entry_point.name} is left out, as importing it failed: {error!r}"
        )
        return None
