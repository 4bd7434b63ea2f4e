"""This module defines the profile of a policy's training data: the names and the ranges of its columns.

A profile changes nothing in how a policy acts. It is what a real robot's limits and warnings go by.
"""

from collections.abc import Callable, Sequence
from typing import Literal, Self

import numpy as np
from pydantic import Field

from embodia.embodiment import Embodiment, Parts
from embodia.schema import Schema

type Values = tuple[float, ...]  # one for each column, in the robot's units
type Flip = Literal["none", "vertical", "horizontal", "both"]


class Columns(Schema):
    """These are the columns of a state or an action. A range of None is unknown."""

    names: tuple[str, ...]  # as in the data set, or else each part's name with a number
    low: Values | None = None  # each column's smallest value in the training data
    high: Values | None = None  # each column's largest value

    @classmethod
    def numbered(cls, parts: Parts) -> Self:
        """Describe the columns of `parts`, of which nothing else is known."""
        return cls(names=tuple(f"{part.name}_{number}" for part in parts for number in range(part.size)))

    @classmethod
    def spanning(cls, rows: np.ndarray) -> Self:
        """Describe the range of some rows, [rows, width], whose columns need no names."""
        finite = np.nan_to_num(rows)
        return cls(names=(), low=finite.min(axis=0).tolist(), high=finite.max(axis=0).tolist())


class CameraProfile(Schema):
    """This profile describes one camera's pictures in the training data."""

    size: tuple[int, int]  # height and width
    flip: Flip = "none"  # what `ingest` did to the recorded pictures


class Profile(Schema):
    """A profile sums up the episodes that a policy was trained on, for one robot. None means unknown."""

    state: Columns  # the names and ranges of the state's columns
    action: Columns  # the same for the action
    max_step: Values | None = None  # the largest change from one action to the next
    # This is the largest distance between an action and the pose that the state showed at that step.
    max_tracking_error: Values | None = None
    # Nearly all states have at least this magnitude, as `realtime.watcher.magnitude` measures it.
    min_state_magnitude: float | None = None
    cameras: dict[str, CameraProfile] = Field(default_factory=dict)  # by each camera's name
    format: str | None = None  # of the recordings
    task: str | None = None  # the instruction, if all episodes have the same

    @classmethod
    def unknown(cls, embodiment: Embodiment) -> Self:
        """Return the profile of a policy whose training data is unknown."""
        return cls(state=Columns.numbered(embodiment.state), action=Columns.numbered(embodiment.action))

    @classmethod
    def merged(cls, profiles: Sequence[Self]) -> Self:
        """Join the profiles of one robot's data sets. Names and pictures are described as in the first."""
        first = profiles[0]
        magnitudes = [profile.min_state_magnitude or 0 for profile in profiles]
        joined = {
            "state": _widest([profile.state for profile in profiles]),
            "action": _widest([profile.action for profile in profiles]),
            "max_step": _by_column(max, [profile.max_step for profile in profiles]),
            "max_tracking_error": _by_column(max, [profile.max_tracking_error for profile in profiles]),
            "min_state_magnitude": min(magnitudes),
            "task": first.task if all(profile.task == first.task for profile in profiles) else None,
        }
        return first.model_copy(update=joined)


def _widest(columns: Sequence[Columns]) -> Columns:
    low = _by_column(min, [one.low for one in columns])
    high = _by_column(max, [one.high for one in columns])
    return Columns(names=columns[0].names, low=low, high=high)


def _by_column(choose: Callable[[Values], float], rows: Sequence[Values | None]) -> Values | None:
    known = [row for row in rows if row is not None]
    return tuple(map(choose, zip(*known, strict=True))) if known else None
