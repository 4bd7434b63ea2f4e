"""This module computes the statistics that LeRobot's processors normalise with."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from embodia.arithmetic import ceil_div
from embodia.datasets.episode import ACTION, STATE
from embodia.datasets.windows import Windows
from embodia.embodiment import Embodiment, width
from embodia.policies import statistics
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
            result[key] = (
                statistics.column_statistics(data, key) if data else statistics.neutral(width(parts))
            )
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
