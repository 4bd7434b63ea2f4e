"""This module defines the `policy` section of a recipe that trains one of LeRobot's policies."""

import re
from itertools import product
from typing import Any, Self

from pydantic import Field, model_validator

from embodia.datasets import limits
from embodia.policies import PolicySettings
from embodia.policies.augment_settings import Augment
from embodia.policies.chunks import RealTimeChunking

# LeRobot builds lists, layers and pictures of these sizes before anything could be estimated.
_LIMITS_BY_KEY = {
    r"chunk_size|horizon|n_obs_steps|n_action_steps": limits.LONGEST_WINDOW,
    r"num_(steps|inference_steps|(inference|train)_timesteps)": limits.MOST_SAMPLING_STEPS,
    r"\w*_layers": 1024,
    r"(crop|resize)_shape|image_(resolution|size)|resize_imgs_with_padding": limits.LONGEST_SIDE,
}


class LeRobotConfig(PolicySettings):
    """These keys choose one of LeRobot's policies, and configure it."""

    type: str = "lerobot"
    name: str  # what LeRobot calls the policy's type
    config: dict[str, Any] = Field(default_factory=dict)  # keys of its configuration; in a spec, all of them
    view_size: tuple[limits.Side, limits.Side] | None = None  # height and width of each camera's picture
    augment: Augment = False
    real_time_chunking: RealTimeChunking = "auto"
    backbone_weights: str | None = None  # for the ResNet of a new model: a name on the hub, or a folder

    ALWAYS_STORED = ("type", "config", "view_size", "augment")
    # LeRobot's policies have three names for the number of sampling steps.
    INFERENCE_KEYS = (
        "config.n_action_steps",
        "config.num_steps",
        "config.num_inference_steps",
        "config.num_inference_timesteps",
        "real_time_chunking",
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key in self.INFERENCE_KEYS:
            value = self.config.get(key.removeprefix("config."))
            if isinstance(value, int) and value < 1:  # LeRobot would give no actions, or noise
                raise ValueError(f"`{key}` is {value}. Give a number above 0")
        return self

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        for (key, value), (pattern, limit) in product(self.config.items(), _LIMITS_BY_KEY.items()):
            numbers = value if isinstance(value, list | tuple) else [value]
            too_large = any(isinstance(number, int | float) and number > limit for number in numbers)
            if too_large and re.fullmatch(pattern, key):
                raise ValueError(f"`config.{key}` is {value}, over the limit of {limit:,}")
        return self
