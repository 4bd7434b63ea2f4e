"""This module finds the options of a simulator that would make it fit a policy, for a refusal to name."""

import json
import shlex
from collections.abc import Mapping
from contextlib import closing, suppress
from typing import Any

from embodia.embodiment import Embodiment
from embodia.simulators.protocols import create


def hint(task: str, options: Mapping[str, Any], wanted: Embodiment) -> str | None:
    """Return a sentence with the options to change so that `task` suits a policy of `wanted`, if any do.

    The simulator's `options_to_fit` guesses them. Only those that are seen to help are named.
    """

    def misfits(changes: Mapping[str, Any]) -> list[str]:
        with closing(create(task, {**options, **changes})) as simulator:
            return wanted.misfits(simulator.embodiment, converted=True)

    # A wrong guess may fail in any way inside a simulator, and must not hide the refusal itself.
    with suppress(Exception):
        changes = _guess(task, options, wanted)
        if not changes:
            return None
        remaining = misfits(changes)
        for key in list(changes):
            others = {other: value for other, value in changes.items() if other != key}
            if len(misfits(others)) <= len(remaining):
                changes = others
        if changes:
            flags = " ".join(_flag(key, value) for key, value in changes.items())
            if remaining:
                return f"With {flags}, only this is left: {'; '.join(remaining)}."
            return f"It fits with {flags}."
    return None


def _guess(task: str, options: Mapping[str, Any], wanted: Embodiment) -> dict[str, Any]:
    """Return the simulator's guess, without the options that already have those values."""
    with closing(create(task, options)) as simulator:
        if not hasattr(simulator, "options_to_fit"):
            return {}
        guessed = simulator.options_to_fit(wanted)
    schema = getattr(simulator, "Options", None)
    in_force = schema.model_validate(dict(options)).model_dump(mode="json") if schema else options
    return {key: value for key, value in guessed.items() if value != in_force.get(key)}


def _flag(key: str, value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return f"--set {shlex.quote(f'simulator.{key}={text}')}"
