"""This module computes the statistics in LeRobot's `meta/stats.json`, exactly and over the whole data set."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from embodia.datasets.normalisation import Guard, jitters
from embodia.platform.storage.columns import by_column

QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}

_STATISTICS = ("min", "max", "mean", "std", *QUANTILES)


def of_numbers(blocks: Iterable[np.ndarray]) -> dict[str, Any]:
    """Return the statistics of each column of a feature, which comes as blocks that lie side by side.

    Each block is [rows, some columns]. NaN marks a gap, and is left out.
    """
    summaries = []
    rows = 0
    for block in blocks:
        rows = len(block)
        has_gaps = block.dtype.kind == "f" and not np.isfinite(block).all()
        if has_gaps:
            summaries += [_summarise(_without_gaps(column)) for column in block.T]
        else:
            summaries.append(_summarise(block))
    statistics = dict(zip(_STATISTICS, np.hstack(summaries).tolist(), strict=True))
    return statistics | {"count": [rows]}


def of_rows(blocks: Iterable[np.ndarray]) -> dict[str, np.ndarray]:
    """Return each column's statistics and whether it `jitters`, given blocks that follow one another."""
    summaries = [
        np.append(_summarise(column[:, None]), jitters(column)) for column in by_column(blocks, float)
    ]
    return dict(zip((*_STATISTICS, "jitters"), np.array(summaries).T, strict=True))


def safe_to_train_on(statistics: dict[str, Any], key: str, names: Sequence[str]) -> dict[str, Any]:
    """Return what `of_numbers` gave for a feature, widened only where LeRobot's training would blow up."""
    measured = {name: np.array(statistics[name]) for name in _STATISTICS}
    guard = Guard(measured)
    low, high, mean, std = (measured[name] for name in ("q01", "q99", "mean", "std"))
    bad_quantiles = guard.blows_up(low, high)
    bad_deviation = guard.blows_up(mean - std, mean + std)
    low, high = np.where(bad_quantiles, guard.range(low, high), (low, high))
    std = np.where(bad_deviation, guard.deviation(mean, std), std)
    changed = bad_quantiles | bad_deviation
    guard.warn(key, [name if is_changed else None for name, is_changed in zip(names, changed, strict=True)])
    return statistics | {"q01": low.tolist(), "q99": high.tolist(), "std": std.tolist()}


def _without_gaps(column: np.ndarray) -> np.ndarray:
    """Return a column's finite values as a block of [values, 1], or a single zero if it has none."""
    finite = column[np.isfinite(column)]
    return finite[:, None] if len(finite) else np.zeros((1, 1))


def _summarise(block: np.ndarray) -> np.ndarray:
    """Return float64 [statistics, columns], in the order of `_STATISTICS`."""
    values = np.ascontiguousarray(block.T, np.float64)
    moments = [values.min(axis=1), values.max(axis=1), values.mean(axis=1), values.std(axis=1)]
    return np.vstack([*moments, np.quantile(values, list(QUANTILES.values()), axis=1)])


def of_pictures(histogram: np.ndarray, frames: int) -> dict[str, Any]:
    """Return the statistics of each RGB channel, given the [3, 256] histogram of `frames` pictures.

    LeRobot wants them on a scale from 0 to 1, and shaped [3, 1, 1].
    """
    levels = np.arange(256) / 255
    frequencies = histogram / histogram.sum(axis=1, keepdims=True)
    occurs = histogram > 0
    mean = frequencies @ levels
    statistics = {
        "min": levels[occurs.argmax(axis=1)],
        "max": levels[255 - occurs[:, ::-1].argmax(axis=1)],
        "mean": mean,
        "std": np.sqrt((frequencies * (levels - mean[:, None]) ** 2).sum(axis=1)),
    }
    cumulative = frequencies.cumsum(axis=1)
    for name, quantile in QUANTILES.items():
        statistics[name] = levels[(cumulative >= quantile).argmax(axis=1)]
    return {name: value.reshape(3, 1, 1).tolist() for name, value in statistics.items()} | {"count": [frames]}
