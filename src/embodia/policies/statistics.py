"""This module measures the statistics that a policy normalises its states and actions with."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from embodia.datasets.convert.statistics import of_rows
from embodia.datasets.normalisation import Guard, Measured
from embodia.datasets.windows import Windows


def column_statistics(data: Sequence[Windows], key: str) -> dict[str, list[Any]]:
    """Return each column's "min", "max", "mean", "std" and quantiles, such as "q01", for STATE or ACTION.

    The data sets must be of one embodiment. A column that nearly rests is widened, and the user is told.
    """
    blocks = (block for windows in data for block in windows.dataset.kept_blocks(key))
    return _widened(of_rows(blocks), key, data[0].dataset.column_names(key))


def neutral(width: int) -> dict[str, list[Any]]:
    """Return statistics that leave so many columns as they are."""
    return _widened(of_rows([np.zeros((1, width))]), "", ())


def _widened(measured: Measured, key: str, names: Sequence[str]) -> dict[str, list[Any]]:
    """Widen the statistics of columns that nearly rest, for each mode of normalisation."""
    guard = Guard(measured)
    stats = {name: values for name, values in measured.items() if name != "jitters"}
    stats["std"] = guard.deviation(measured["mean"], measured["std"])
    stats["min"], stats["max"] = guard.range(measured["min"], measured["max"])

    def widen(low: str, high: str) -> None:
        ends = guard.range(measured[low], measured[high])
        stats[low], stats[high] = np.where(guard.still, (stats["min"], stats["max"]), ends)

    widen("q01", "q99")
    guard.warn(key, names)
    widen("q10", "q90")  # ordinary columns, such as a gripper's, rest between these two and merit no warning
    return {name: values.tolist() for name, values in stats.items()}
