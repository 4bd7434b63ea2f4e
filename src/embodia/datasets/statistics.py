"""The statistics of LeRobot's `meta/stats.json`, exact over the whole data set."""

from typing import Any

import numpy as np

QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}


def of_numbers(values: np.ndarray) -> dict[str, Any]:
    """For [rows, width] values."""
    found = {
        "min": values.min(axis=0),
        "max": values.max(axis=0),
        "mean": values.mean(axis=0, dtype=np.float64),
        "std": values.std(axis=0, dtype=np.float64),
        **dict(zip(QUANTILES, np.quantile(values, list(QUANTILES.values()), axis=0), strict=True)),
    }
    return {name: value.tolist() for name, value in found.items()} | {"count": [len(values)]}


def of_pictures(histogram: np.ndarray, frames: int) -> dict[str, Any]:
    """For a [3, 256] histogram. LeRobot wants values from 0 to 1, shaped [3, 1, 1]."""
    levels, share = np.arange(256) / 255, histogram / histogram.sum(axis=1, keepdims=True)
    mean = share @ levels
    found = {
        "min": levels[(histogram > 0).argmax(axis=1)],
        "max": levels[255 - (histogram[:, ::-1] > 0).argmax(axis=1)],
        "mean": mean,
        "std": np.sqrt((share * (levels - mean[:, None]) ** 2).sum(axis=1)),
        **{name: levels[(share.cumsum(axis=1) >= q).argmax(axis=1)] for name, q in QUANTILES.items()},
    }
    return {name: value.reshape(3, 1, 1).tolist() for name, value in found.items()} | {"count": [frames]}
