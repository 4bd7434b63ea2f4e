"""This module defines the `policy` section of a recipe that trains one of LeRobot's policies."""

from typing import Any, Self

from pydantic import Field, PositiveInt, model_validator

from embodia.policies import PolicySettings
from embodia.policies.augment_settings import Augment


class LeRobotConfig(PolicySettings):
    """These keys choose one of LeRobot's policies, and configure it."""

    type: str = "lerobot"
    name: str  # what LeRobot calls the policy's type
    config: dict[str, Any] = Field(default_factory=dict)  # keys of its configuration; in a spec, all of them
    view_size: tuple[PositiveInt, PositiveInt] | None = None  # height and width of each camera's picture
    augment: Augment = False

    ALWAYS_STORED = ("type", "config", "view_size", "augment")
    # LeRobot's policies have three names for the number of sampling steps.
    INFERENCE_KEYS = (
        "config.n_action_steps",
        "config.num_steps",
        "config.num_inference_steps",
        "config.num_inference_timesteps",
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key in self.INFERENCE_KEYS:
            value = self.config.get(key.removeprefix("config."))
            if isinstance(value, int) and value < 1:  # LeRobot would give no actions, or noise
                raise ValueError(f"`{key}` is {value}. Give a number above 0")
        return self
