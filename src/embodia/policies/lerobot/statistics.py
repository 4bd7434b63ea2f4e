"""This module computes the statistics that LeRobot's processors normalise with."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from embodia.arithmetic import ceil_div
from embodia.datasets.convert import statistics
from embodia.datasets.episode import ACTION, STATE
from embodia.datasets.normalisation import Guard, Measured
from embodia.datasets.windows import Windows
from embodia.embodiment import Embodiment, width
from embodia.policies.lerobot.transform import View

type Statistics = dict[str, dict[str, Any]]  # by a batch's key, and then by a name such as "mean"

_IMAGENET = {"mean": [[[0.485]], [[0.456]], [[0.406]]], "std": [[[0.229]], [[0.224]], [[0.225]]]}
_PICTURES_AVERAGED = 128
_LEAST_DEVIATION = 0.01  # of a camera that sees nothing move


def of_data(data: Sequence[Windows], robot: Embodiment, views: Mapping[str, View]) -> Statistics:
    """Return the statistics of the data's states and actions. Pictures get ImageNet's, as in lerobot-train.

    Without data, the statistics leave numbers as they are.
    """
    result: Statistics = dict.fromkeys(views, _IMAGENET)
    for key, parts in ((STATE, robot.state), (ACTION, robot.action)):
        if parts:
            blocks = (block for windows in data for block in windows.dataset.kept_blocks(key))
            measured = statistics.of_rows(blocks if data else [np.zeros((1, width(parts)))])
            result[key] = _widened(measured, key, data[0].dataset.column_names(key) if data else ())
    return result


def mean_pictures(data: Sequence[Windows], views: Mapping[str, View]) -> Statistics:
    """Return statistics that subtract each camera's mean picture, [3, height, width].

    A random backbone needs these. It has no working BatchNorm, and would see little but the background.
    """
    per_source = ceil_div(_PICTURES_AVERAGED, len(data))
    result = {}
    for key, view in views.items():
        windows = (window for source in data for window in source.spread(per_source))
        frames = torch.cat(
            [view.convert(torch.from_numpy(window.pictures(view.camera)[:1])) for window in windows]
        )
        mean = frames.mean(dim=0)
        deviation = (frames - mean).std(dim=(0, 2, 3)).clamp(min=_LEAST_DEVIATION)
        result[key] = {"mean": mean, "std": deviation.view(3, 1, 1)}
    return result


def _widened(measured: Measured, key: str, names: Sequence[str]) -> dict[str, list[Any]]:
    """Widen the statistics of columns that nearly rest, for each of LeRobot's modes of normalisation."""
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
