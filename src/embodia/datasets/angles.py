"""This module interpolates angles that wrap round, such as a joint that passes from +pi to -pi."""

import math
import re

import numpy as np

RADIANS_PER_TURN = 2 * math.pi
DEGREES_PER_TURN = 360.0

# A step wraps if it is a whole turn to within this fraction of a turn. Less is allowed without a unit, as the
# column may be no angle at all.
_WRAP_TOLERANCE = 1 / 4
_WRAP_TOLERANCE_WITHOUT_UNIT = 1 / 12
_RANGE_TOLERANCE = 0.01  # a rounded angle may lie this fraction of a turn outside its range
_LONGEST_WRAP = 1.0  # seconds. Given more time, a joint may truly have gone the long way round


def full_turn(unit: str) -> float | None:
    """Return the size of a turn in a part's unit, or None if that is no unit of angle."""
    if re.search(r"/\s*s", unit):  # a speed
        return None
    if re.search(r"\brad(ian)?s?\b", unit, re.IGNORECASE):
        return RADIANS_PER_TURN
    if re.search(r"\bdeg(ree)?s?\b|°", unit, re.IGNORECASE):
        return DEGREES_PER_TURN
    return None


def interpolate(
    new_times: np.ndarray, times: np.ndarray, column: np.ndarray, turn: float | None = None
) -> np.ndarray:
    """Interpolate a column linearly, as `np.interp` does, but the short way round wherever it wraps.

    `turn` is the size of a turn in the column's unit. Without it, radians and degrees are both tried.
    """
    tolerance = _WRAP_TOLERANCE if turn else _WRAP_TOLERANCE_WITHOUT_UNIT
    steps = np.diff(column)
    for period in [turn] if turn else [RADIANS_PER_TURN, DEGREES_PER_TURN]:
        wraps = (np.abs(steps) > (1 - tolerance) * period) & (np.diff(times) <= _LONGEST_WRAP)
        if wraps.any() and _range(column, period):
            short_steps = steps - wraps * np.sign(steps) * period
            before = np.clip(np.searchsorted(times, new_times, side="right") - 1, 0, len(times) - 1)
            fractions = np.interp(new_times, times, np.arange(len(times))) - before
            # Each value starts from a sample, so that the samples themselves come back as they were.
            values = column[before] + fractions * np.append(short_steps, 0)[before]
            return into_range(values, column, period)
    return np.interp(new_times, times, column)


def into_range(values: np.ndarray, recorded: np.ndarray, turn: float) -> np.ndarray:
    """Wrap angles that have just left the range in which the `recorded` ones lie, if that is one turn."""
    bounds = _range(recorded, turn)
    if bounds is None:
        return values
    low, high = bounds
    return values + turn * (values < low) - turn * (values > high)


def _range(column: np.ndarray, turn: float) -> tuple[float, float] | None:
    """Return the bounds of the turn that holds all angles, which is centred on zero or starts there."""
    margin = _RANGE_TOLERANCE * turn
    for low in (-turn / 2, 0.0):
        if low - margin <= column.min() and column.max() <= low + turn + margin:
            return min(low, column.min()), max(low + turn, column.max())
    return None
