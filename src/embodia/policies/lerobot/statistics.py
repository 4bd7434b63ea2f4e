"""This module computes the statistics that LeRobot's processors normalise with."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from embodia.arithmetic import ceil_div
from embodia.datasets.convert import statistics
from embodia.datasets.episode import ACTION, STATE
from embodia.datasets.windows import Windows
from embodia.embodiment import Embodiment, width
from embodia.policies.lerobot.transform import View

type Statistics = dict[str, dict[str, Any]]  # by a batch's key, and then by a name such as "mean"

_IMAGENET = {"mean": [[[0.485]], [[0.456]], [[0.406]]], "std": [[[0.229]], [[0.224]], [[0.225]]]}
_PICTURES_AVERAGED = 128
_LEAST_DEVIATION = 0.01  # of a camera that sees nothing move
_SMALLEST_RANGE = 1e-6  # a column that varies less counts as constant


def of_data(data: Sequence[Windows], robot: Embodiment, views: Mapping[str, View]) -> Statistics:
    """Return the statistics of the data's states and actions. Pictures get ImageNet's, as in lerobot-train.

    Without data, the statistics leave numbers as they are.
    """
    result: Statistics = dict.fromkeys(views, _IMAGENET)
    for key, parts in ((STATE, robot.state), (ACTION, robot.action)):
        if parts:
            rows = [windows.dataset.kept_rows(key) for windows in data] or [np.zeros((1, width(parts)))]
            result[key] = _widened(statistics.of_numbers([np.concatenate(rows)]))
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


def _widened(measured: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Widen the statistics of columns that hardly move, which LeRobot would divide by 1e-8.

    Such a column's quantiles become its extremes, and a constant column is only centred.
    """
    stats = {name: np.array(values) for name, values in measured.items() if name != "count"}
    constant = stats["max"] - stats["min"] < _SMALLEST_RANGE
    stats["std"] = np.where(constant, 1, stats["std"])
    stats["min"] = np.where(constant, stats["min"] - 1, stats["min"])
    stats["max"] = np.where(constant, stats["max"] + 1, stats["max"])
    for low, high in (("q01", "q99"), ("q10", "q90")):
        narrow = stats[high] - stats[low] < _SMALLEST_RANGE
        stats[low], stats[high] = np.where(narrow, (stats["min"], stats["max"]), (stats[low], stats[high]))
    return {name: values.tolist() for name, values in stats.items()}
