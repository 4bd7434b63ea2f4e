"""This module checks and converts the arguments of the public functions, as the command line would."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from pathlib import Path
from typing import Any

from embodia.errors import InputError

type Location = str | Path  # s3:// and other addresses must be a str
type Overrides = Mapping[str, Any] | None
type Summary = dict[str, Any]
type Callback = Callable[[Summary], object] | None

_LARGEST_SEED = 2**31


def command[**Arguments](function: Callable[Arguments, Summary]) -> Callable[Arguments, Summary]:
    """Make a function leave its caller's process as it found it, and return plain JSON values."""

    @wraps(function)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Summary:
        from embodia.platform import cluster

        with cluster.as_guest():
            return plain(function(*arguments, **options))

    return call


def plain(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `values` as JSON holds them: paths become text, and tuples and NumPy's values plain ones."""

    def convert(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else str(value)

    return json.loads(json.dumps(values, default=convert))


def given(**values: Any) -> dict[str, Any]:
    """Return those of `values` that are not None."""
    return {name: value for name, value in values.items() if value is not None}


def keys(overrides: Overrides, **flags: Any) -> dict[str, Any]:
    """Join the keys of --set with those that have flags of their own, which win."""
    return plain({**(overrides or {}), **given(**flags)})


def require_positive(**numbers: float | None) -> None:
    """Refuse a number that is given, and is not above 0."""
    for name, number in given(**numbers).items():
        if not number > 0:
            raise InputError(f"`{name}` is {number}. Give a number above 0.")


def require_within(low: float, high: float, **numbers: float | None) -> None:
    """Refuse a number that is given, and lies outside `low` to `high`."""
    for name, number in given(**numbers).items():
        if not low <= number <= high:
            raise InputError(f"`{name}` is {number}. Give a number from {low} to {high}.")


def require_seed(seed: int | None) -> None:
    """Refuse an episode's seed that is given, and that a simulator would not take."""
    require_within(0, _LARGEST_SEED, seed=seed)


def several(locations: Location | Sequence[Location]) -> list[Location]:
    """Return one location, or several, as a list."""
    return [locations] if isinstance(locations, str | Path) else list(locations)


def text(location: Location | None) -> str | None:
    """Return an optional location as text."""
    return None if location is None else str(location)
