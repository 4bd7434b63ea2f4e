"""The statistics of LeRobot's `meta/stats.json`, exact over the whole data set."""

from collections.abc import Iterable
from typing import Any

import numpy as np

QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}


def of_numbers(blocks: Iterable[np.ndarray]) -> dict[str, Any]:
    """For [rows, some columns] blocks that lie side by side. NaN marks a gap, and is left out."""
    found, rows = [], 0
    for block in blocks:
        rows = len(block)
        whole = block.dtype.kind != "f" or np.isfinite(block).all()
        found += [_summarise(block)] if whole else [_summarise(_finite(column)) for column in block.T]
    names = ("min", "max", "mean", "std", *QUANTILES)
    return dict(zip(names, np.hstack(found).tolist(), strict=True)) | {"count": [rows]}


def _finite(column: np.ndarray) -> np.ndarray:
    kept = column[np.isfinite(column)]
    return kept[:, None] if len(kept) else np.zeros((1, 1))


def _summarise(block: np.ndarray) -> np.ndarray:
    values = np.ascontiguousarray(block.T, np.float64)
    moments = [values.min(axis=1), values.max(axis=1), values.mean(axis=1), values.std(axis=1)]
    return np.vstack([*moments, np.quantile(values, list(QUANTILES.values()), axis=1)])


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
