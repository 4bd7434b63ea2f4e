"""This module answers questions about a stream's timestamps, which are in seconds and need not be sorted."""

import numpy as np

_LATE = 0.5  # a sample is late if it lies this many seconds before an earlier one
_MOST_LATE_SAMPLES = 2


def nearest(times: np.ndarray, wanted_times: np.ndarray) -> np.ndarray:
    """Return the index of the sample that was recorded closest to each of `wanted_times`."""
    order = np.argsort(times, kind="stable")
    midpoints = (times[order][1:] + times[order][:-1]) / 2
    return order[np.searchsorted(midpoints, wanted_times)]


def run_backwards(times: np.ndarray) -> bool:
    """Tell whether a clock was set back, as opposed to a few samples that came late."""
    is_late = np.maximum.accumulate(times) - times > _LATE
    return bool(is_late.sum() > _MOST_LATE_SAMPLES)
