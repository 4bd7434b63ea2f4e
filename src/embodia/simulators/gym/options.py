"""This module defines the options of the simulator `gym`."""

from typing import Any

from pydantic import Field, PositiveInt, field_validator

from embodia.datasets.card import Card, load_card
from embodia.schema import Schema


class Options(Schema):
    """These options are the `simulator` section of a suite."""

    card: Card | None = None
    """The card that says what the environment's numbers mean: a built-in card's name, a file from the current
    folder or from a pipeline's, or the card's keys in place, which suits a cluster that lacks the file. With
    None, PushT, Aloha and Meta-World get their built-in cards, and any other environment is refused."""
    kwargs: dict[str, Any] = Field(default_factory=dict)
    """Arguments for the environment's constructor, or for an EnvHub repository's `make_env`. Meta-World takes
    `observation_width`, `observation_height` and `fast_rendering`."""
    steps: PositiveInt | None = None
    """The most steps of an episode. None keeps the task's limit. That of EnvHub and of LeRobot's other
    simulators can only be shortened."""
    instruction: str | None = None
    """The text that the policy is given. None means LeRobot's text for the task, or else the environment's
    `task_description`, or else its id."""
    block: PositiveInt | None = None
    """How many episodes step together, and so share a batch of the policy. None means 5, or 1 for EnvHub and
    for LeRobot's other simulators."""
    trust_remote_code: bool = False
    """Allows an EnvHub repository's code to be downloaded and run, with all your rights."""

    @field_validator("card", mode="before")
    @classmethod
    def _load_named_card(cls, card: Any) -> Any:
        return load_card(card) if isinstance(card, str) else card


class MetaWorldPictures(Schema):
    """These are the keys under `kwargs` for Meta-World. The defaults give LeRobot's pictures."""

    observation_width: PositiveInt = 480
    """The width of the pictures, in pixels."""
    observation_height: PositiveInt = 480
    """The height of the pictures, in pixels."""
    fast_rendering: bool = False
    """Leaves out shadows, reflections and anti-aliasing, which are most of a picture's cost on a CPU."""
