"""This module converts between nested settings and dotted keys, such as `optimizer.lr`."""

from collections.abc import Collection, Mapping
from typing import Any


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested `values` under dotted keys. An empty section disappears."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def is_within(key: str, sections: Collection[str]) -> bool:
    """Tell whether a dotted key is one of `sections`, or lies inside one."""
    return any(f"{key}.".startswith(f"{section}.") for section in sections)


def remove(values: dict[str, Any], key: str) -> None:
    """Delete a dotted key from nested `values`, if it is there."""
    *sections, last = key.split(".")
    for section in sections:
        values = values.get(section) or {}
    values.pop(last, None)
