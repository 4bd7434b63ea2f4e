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
    """This value chooses one of LeRobot's policies."""
    name: str
    """LeRobot's name for the policy, such as `act`, `diffusion`, `smolvla`, `pi05` or `groot`."""
    # In a spec, this holds every key of the configuration.
    config: dict[str, Any] = Field(default_factory=dict)
    """Any keys of LeRobot's configuration of that policy, such as `chunk_size`. The others keep the starting
    model's values, or else LeRobot's defaults. The input and output features come from the data."""
    view_size: tuple[limits.Side, limits.Side] | None = None
    """The height and width in pixels to which every camera's picture is resized, also by an export. By
    default, it is the size that the starting checkpoint used, or else the recorded one."""
    augment: Augment = False
    """Random crops and colour changes while training. `true` is NVIDIA's DROID setting, and the keys `crop`,
    `colour` and `camera_dropout` choose another."""
    real_time_chunking: RealTimeChunking = "auto"
    """How a new chunk follows the one that the robot is playing. `guided` is LeRobot's guidance, as set by
    `config.rtc_config`; `trained` needs a pi0.5 that was trained with `config.rtc_training_max_delay`; and
    `none` only aligns the chunks in time. `auto` takes the first of `trained` and `guided` that
    the policy has."""
    backbone_weights: str | None = None
    """A name on the hub or a folder from which a new model's ResNet starts, such as `timm/resnet18.a1_in1k`.
    It must hold a `model.safetensors` with torchvision's tensor names. By default, LeRobot's own
    `config.pretrained_backbone_weights` decides."""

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
