"""This module keeps a column that nearly rests from blowing up its normalisation.

Such a column's quantiles or deviation measure its noise, and dividing by them makes a real move huge. The
statistics of any other column stay exactly as they were measured.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from embodia.platform import progress

_LARGEST_NORMALISED = 50  # no recorded value may lie further from 0 after normalisation
_FARTHEST_WHEN_WIDENED = 10  # where a widened range puts the farthest value
_CONSTANT_RANGE = 1e-6  # a column that varies less is constant
# A range may be noise if it is below both a millimetre or a milliradian, and a share of the widest column's.
_NOISE_RANGE = 1e-3
_NOISE_SHARE = 0.01
_STEPS_SAMPLED = 2**16

type Measured = Mapping[str, np.ndarray]  # by a name such as "min", one value for each column


def jitters(column: np.ndarray) -> bool:
    """Tell whether a column's values, in the order of time, say little about their successors."""
    stride = max(len(column) // _STEPS_SAMPLED, 1)
    before = column[:-1:stride].astype(np.float64)
    steps = column[1::stride] - before
    # The mean squared step is twice the variance for white noise, and far below it for a motion.
    return len(steps) > 0 and bool(np.mean(steps**2) >= before.var())


class Guard:
    """A guard widens the statistics of one vector's columns where they need it, and tells the user.

    `measured` has "min", "max", "q01" and "q99", and perhaps what `jitters` says, under "jitters". `others`,
    [rows, columns], are further values that the same statistics will normalise.
    """

    def __init__(self, measured: Measured, others: np.ndarray | None = None) -> None:
        self._measured = measured
        self._extremes = np.array([measured["min"], measured["max"]])
        self._all_values = self._extremes if others is None else np.concatenate([self._extremes, others])
        spread = measured["max"] - measured["min"]
        self._noise = max(min(_NOISE_RANGE, _NOISE_SHARE * spread.max(initial=0)), _CONSTANT_RANGE)
        mostly_constant = measured["q99"] - measured["q01"] < _CONSTANT_RANGE
        is_erratic = mostly_constant | np.asarray(measured.get("jitters", False), bool)
        self._constant = spread < _CONSTANT_RANGE
        self.still = self._constant | ((spread < self._noise) & is_erratic)  # these columns are only centred
        self._widened = np.zeros_like(self.still)

    def range(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """Return [2, columns], the values to map to -1 and 1 in place of the quantiles `low` and `high`."""
        rests = (high - low < _CONSTANT_RANGE) | ((high - low < self._noise) & self.blows_up(low, high))
        ends = np.where(rests, self._extremes, (low, high))
        ends = np.where(self.still, (low - 1, high + 1), ends)
        centre = ends.mean(axis=0)
        half = self._reach(centre) / _FARTHEST_WHEN_WIDENED
        too_narrow = self.blows_up(*ends)
        self._widened |= (rests & ~self.still) | too_narrow
        return np.where(too_narrow, (centre - half, centre + half), ends)

    def deviation(self, mean: np.ndarray, std: np.ndarray) -> np.ndarray:
        """Return what to divide by in place of the standard deviation."""
        std = np.where(self.still, 1, std)
        too_narrow = self.blows_up(mean - std, mean + std)
        self._widened |= too_narrow
        return np.where(too_narrow, self._reach(mean) / _FARTHEST_WHEN_WIDENED, std)

    def blows_up(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """Tell for each column whether mapping `low` to -1 and `high` to 1 makes some value too large."""
        half = np.maximum(high - low, _CONSTANT_RANGE / _LARGEST_NORMALISED) / 2
        return self._reach((low + high) / 2) > _LARGEST_NORMALISED * half

    def _reach(self, centre: np.ndarray) -> np.ndarray:
        return np.abs(self._all_values - centre).max(axis=0)

    def warn(self, vector: str, names: Sequence[str | None]) -> None:
        """Name the columns that were only centred or widened so far. One that has no name is passed over."""
        for column, name in enumerate(names):
            if name and (self._widened[column] or self.still[column]):
                progress.say(self._message(column, f"The column {name} of `{vector}`"))

    def _message(self, column: int, subject: str) -> str:
        low, high = (self._measured[name][column] for name in ("q01", "q99"))
        if self._widened[column]:
            values = self._all_values[:, column]
            return (
                f"warning: {subject} nearly always lies between {low:.3g} and {high:.3g}, but spans "
                f"{values.min():.3g} to {values.max():.3g}. Its normalisation is widened to take those "
                "values in. If they are glitches, drop their episodes with `embodia edit`."
            )
        if self._constant[column]:  # as an unused gripper is, whose value a policy may have converted
            return f"{subject} is constant, so its normalisation only centres it."
        centre = (low + high) / 2
        return f"warning: {subject} holds only noise at {centre:.3g}, so its normalisation only centres it."
