"""What LeRobot's processors normalise with."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from embodia.datasets.convert import statistics
from embodia.datasets.episode import ACTION, STATE
from embodia.datasets.windows import Windows
from embodia.embodiment import Embodiment, width
from embodia.policies.lerobot.transform import View

type Statistics = dict[str, dict[str, Any]]  # by a batch's key, and by their name

_IMAGENET = {"mean": [[[0.485]], [[0.456]], [[0.406]]], "std": [[[0.229]], [[0.224]], [[0.225]]]}
_PICTURES_AVERAGED = 128
_LEAST_DEVIATION = 0.01  # of a camera that sees nothing move


def usual(data: Sequence[Windows], robot: Embodiment, views: Mapping[str, View]) -> Statistics:
    """Pictures get ImageNet's, as in lerobot-train. Without data, numbers stay as they are."""
    found: Statistics = dict.fromkeys(views, _IMAGENET)
    for key, parts in ((STATE, robot.state), (ACTION, robot.action)):
        if parts:
            rows = [windows.dataset.rows[key] for windows in data] or [np.zeros((1, width(parts)))]
            found[key] = _widened(statistics.of_numbers([np.concatenate(rows)]))
    return found


def mean_pictures(data: Sequence[Windows], views: Mapping[str, View]) -> Statistics:
    """For a random backbone, which has no working BatchNorm and would see little but the background."""
    found, count = {}, -(-_PICTURES_AVERAGED // len(data))
    for key, view in views.items():
        windows = (window for source in data for window in source.spread(count))
        frames = torch.cat(
            [view.of(torch.from_numpy(window.pictures(view.camera)[:1])) for window in windows]
        )
        deviation = (frames - (mean := frames.mean(dim=0))).std(dim=(0, 2, 3)).clamp(min=_LEAST_DEVIATION)
        found[key] = {"mean": mean, "std": deviation.view(3, 1, 1)}
    return found


def _widened(found: Mapping[str, Any]) -> dict[str, list[Any]]:
    """LeRobot divides a column that hardly moves by 1e-8. It gets its extremes, or is only centred."""
    its = {name: np.array(values) for name, values in found.items() if name != "count"}
    still = its["max"] - its["min"] < 1e-6
    its["std"] = np.where(still, 1, its["std"])
    its["min"], its["max"] = its["min"] - still, its["max"] + still
    for low, high in (("q01", "q99"), ("q10", "q90")):
        narrow = its[high] - its[low] < 1e-6
        its[low], its[high] = np.where(narrow, (its["min"], its["max"]), (its[low], its[high]))
    return {name: values.tolist() for name, values in its.items()}
