"""This module defines what a spec stores of the way in which GR00T N1.5 sees one robot."""

from typing import Literal

from embodia.policies import PolicySpec
from embodia.policies.base_model import BaseModelRef
from embodia.policies.groot.architecture import Architecture
from embodia.schema import Schema

# NVIDIA's trainer and LeRobot's prepare pictures and prompts differently, so a model keeps to its own.
Layout = Literal["nvidia", "lerobot"]
Mode = Literal["min_max", "mean_std", "q99", "binary", "sin_cos", "rotation_6d", "axis_angle", "none"]
type Statistics = dict[str, tuple[float, ...]]  # by a name such as "min", one value for each column


class Quantity(Schema):
    """A quantity is a run of a state's or an action's columns that GR00T knows by one key."""

    key: str
    size: int
    statistics: Statistics
    rotation: str | None = None  # NVIDIA's name for the form in which the robot has it
    absolute: bool = True  # whether its last value, and not 0, fills a chunk beyond the episode's end
    start: int = 0  # its first column in the robot's vector
    mode: Mode = "min_max"

    @property
    def columns(self) -> slice:
        """The columns of the robot's vector that hold these values."""
        return slice(self.start, self.start + self.size)

    @property
    def normalised_size(self) -> int:
        """The number of columns that it has for the model."""
        return {"sin_cos": 2 * self.size, "rotation_6d": 6, "axis_angle": 3}.get(self.mode, self.size)


class View(Schema):
    """A view is one of the pictures in the prompt."""

    key: str  # the original trainer's name for it
    camera: str  # the robot's
    size: tuple[int, int]  # the height and the width of the recordings


class Inputs(Schema):
    """These are the robot's pictures and numbers, in the order in which the model takes them."""

    tag: str
    slot: int  # the index of the tag's own projectors
    views: tuple[View, ...]
    state: tuple[Quantity, ...]
    action: tuple[Quantity, ...]


class Convention(Schema):
    """A convention holds all that is needed to build the network, and to pass a robot's data through it."""

    layout: Layout
    architecture: Architecture
    eagle: BaseModelRef | None  # the tokenizer's files; None means that they lie in the model's own folder
    inputs: Inputs

    @classmethod
    def of(cls, spec: PolicySpec) -> "Convention":
        """Return the convention of the one robot that a GR00T policy drives."""
        return cls.model_validate(spec.robots[0].convention)
