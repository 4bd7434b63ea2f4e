"""This module lets results be extended under the protocol that they began with, after a suite was revised."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from embodia.platform import progress
from embodia.platform.storage.files import location, read_stored
from embodia.platform.storage.output import BOOKKEEPING, StageRequest

# These are the simulator's options that a built-in suite had in version 0.1.0, where it has others today.
_EARLIER_OPTIONS = {"robotwin": {"instructions": "unseen"}}


def as_begun(suite_name: str | Path, overrides: Mapping[str, Any], out: str | Path) -> dict[str, Any]:
    """Return the overrides that give a built-in suite the earlier options which the folder `out` holds."""
    earlier = _EARLIER_OPTIONS.get(str(suite_name))
    request_file = location(out) / BOOKKEEPING / "job.json"
    if not earlier or "simulator" in overrides or not request_file.exists():
        return {}
    stored = read_stored(request_file, StageRequest).request.get("simulator") or {}
    kept = {}
    for option, value in earlier.items():
        key = f"simulator.{option}"
        is_overridden = any(f"{given}.".startswith(f"{key}.") for given in overrides)
        if stored.get(option) == value and not is_overridden:
            progress.say(
                f"{out} began with {key}={value}, and keeps that. A new folder gets the suite's own."
            )
            kept[key] = value
    return kept
