"""This module defines the options of the simulator `gym`."""

from typing import Any

from pydantic import Field, PositiveInt, field_validator

from embodia.datasets.card import Card, load_card
from embodia.schema import Schema


class Options(Schema):
    """These options are the `simulator` section of a suite."""

    card: Card | None = None  # given by its name, by its file, or in place
    kwargs: dict[str, Any] = Field(default_factory=dict)  # for the environment's constructor
    steps: PositiveInt | None = None  # instead of the task's limit
    instruction: str | None = None
    block: PositiveInt | None = None  # how many episodes step together
    trust_remote_code: bool = False  # allows the code of an environment on the hub to run

    @field_validator("card", mode="before")
    @classmethod
    def _load_named_card(cls, card: Any) -> Any:
        return load_card(card) if isinstance(card, str) else card


class MetaWorldPictures(Schema):
    """These are the keys under `kwargs` for Meta-World. The defaults give LeRobot's pictures."""

    observation_width: PositiveInt = 480
    observation_height: PositiveInt = 480
    fast_rendering: bool = False  # without shadows, reflections and anti-aliasing
