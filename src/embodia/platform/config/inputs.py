"""This module compares a stage's inputs with those that an output folder was made from."""

import json
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from embodia.platform.config.dotted import flatten, is_within
from embodia.platform.redaction import redacted


class Difference(NamedTuple):
    """A difference is a dotted key that had one value when the folder was made, and has another now."""

    key: str
    before: Any
    now: Any


class Inputs(dict[str, Any]):
    """Inputs are the values that decide what a stage makes.

    Two sets of dotted keys loosen the comparison with stored inputs. `ignored` keys may differ, although an
    earlier release stored them. `optional` keys hold their default, so stored inputs may lack them.
    """

    def __init__(
        self, values: Mapping[str, Any], *, ignored: Collection[str] = (), optional: Collection[str] = ()
    ) -> None:
        super().__init__(values)
        self.ignored = tuple(ignored)
        self.optional = tuple(optional)

    def plus(self, more: Mapping[str, Any]) -> "Inputs":
        """Return these inputs with some more values."""
        return Inputs({**self, **more}, ignored=self.ignored, optional=self.optional)


def as_stored(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `values` as they come back from a JSON file, without any secrets."""
    return redacted(json.loads(json.dumps(values, default=str)))


def differences(stored: Mapping[str, Any], inputs: Mapping[str, Any]) -> list[Difference]:
    """List the keys in which `inputs` differ from `stored`. Either may be nested or flat."""
    if not isinstance(inputs, Inputs):
        inputs = Inputs(inputs)
    before = flatten(stored)
    now = flatten(as_stored(inputs))
    skipped = list(inputs.ignored)
    for section in inputs.optional:
        was_stored = any(is_within(key, [section]) for key in before)
        if not was_stored:
            skipped.append(section)
    return [
        Difference(key, before.get(key), now.get(key))
        for key in now | before
        if before.get(key) != now.get(key) and not is_within(key, skipped)
    ]
