"""This module puts into words how a request differs from the one that an output folder was made for."""

import textwrap
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from embodia.platform.config.inputs import Difference, differences

_MOST_SHOWN = 2
_LONGEST_VALUE = 160  # characters


def describe(stored: Mapping[str, Any], inputs: Mapping[str, Any]) -> str:
    """Name the first keys that differ, with both their values. Return an empty text if none does."""
    leaves = (leaf for difference in differences(stored, inputs) for leaf in _leaves(difference))
    return "; ".join(
        f"its {key} was {_shortened(before)}, and is now {_shortened(now)}"
        for key, before, now in islice(leaves, _MOST_SHOWN)
    )


def _leaves(difference: Difference) -> Iterator[Difference]:
    """Narrow a difference between two lists of as many mappings down to the keys within them."""
    key, before, now = difference
    if not (_holds_mappings(before) and _holds_mappings(now) and len(before) == len(now)):
        yield difference
        return
    for index, (old, new) in enumerate(zip(before, now, strict=True)):
        inner = differences(old, new)
        if old != new and not inner:  # a key that is absent from one, and null in the other
            yield Difference(f"{key}.{index}", old, new)
        for name, old_value, new_value in inner:
            yield from _leaves(Difference(f"{key}.{index}.{name}", old_value, new_value))


def _holds_mappings(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, Mapping) for item in value)


def _shortened(value: Any) -> str:
    text = _in_words(value)
    return text if len(text) <= _LONGEST_VALUE else textwrap.wrap(text, _LONGEST_VALUE)[0] + "..."


def _in_words(value: Any) -> str:
    match value:
        case None:
            return "not set"
        case bool():
            return str(value).lower()
        case {"name": name}:
            return str(name)
        case Mapping():
            return " ".join(f"{key}={_in_words(item)}" for key, item in value.items()) or "empty"
        case list():
            return ", ".join(map(_in_words, value)) or "empty"
    return str(value) or "empty"
