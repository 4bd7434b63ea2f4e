"""What a robot's pictures and numbers mean. It travels with data sets, checkpoints and simulators."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, Self

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from embodia.schema import Schema

Meaning = Literal[
    "joint_position",
    "joint_delta",
    "joint_velocity",
    "position",
    "position_delta",
    "rotation",
    "rotation_delta",
    "gripper",
    "other",
]
RotationForm = Literal["euler_xyz", "axis_angle", "quat_xyzw", "quat_wxyz", "rot6d"]
ROTATION_SIZES = {"euler_xyz": 3, "axis_angle": 3, "quat_xyzw": 4, "quat_wxyz": 4, "rot6d": 6}


class Camera(Schema):
    name: str = Field(pattern=r"^\w[\w.-]*$")  # it becomes a folder's name
    view: Literal["exterior", "wrist", "head"] = "exterior"
    ALWAYS_STORED: ClassVar[tuple[str, ...]] = ("view",)


class Part(Schema):
    """Neighbouring columns of a state or an action that mean one thing."""

    name: str
    size: PositiveInt
    meaning: Meaning
    unit: str = "unknown"
    rotation: RotationForm | None = None
    open: float | None = None  # a gripper's value when it is fully open
    closed: float | None = None
    ALWAYS_STORED: ClassVar[tuple[str, ...]] = ("unit", "rotation", "open", "closed")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.meaning.startswith("rotation") != (self.rotation is not None):
            raise ValueError("a rotation, and nothing else, needs its form in the key `rotation`")
        if self.rotation and self.size != ROTATION_SIZES[self.rotation]:
            raise ValueError(f"{self.rotation} has {ROTATION_SIZES[self.rotation]} values, not {self.size}")
        if (self.open, self.closed) != (None, None):
            if self.meaning != "gripper":
                raise ValueError("only a gripper has `open` and `closed`")
            if self.open is None or self.closed is None or self.open == self.closed:
                raise ValueError("a gripper needs both `open` and `closed`, with different values")
        return self

    def __str__(self) -> str:
        detail = self.unit if self.open is None else f"{self.open:g} open, {self.closed:g} closed"
        return f"{self.size} {self.meaning} ({', '.join(filter(None, [self.rotation, detail]))})"


Parts = tuple[Part, ...]


def width(parts: Parts) -> int:
    return sum(part.size for part in parts)


def columns(parts: Parts) -> list[tuple[Part, slice]]:
    """Each part with the columns that it takes up."""
    return [(part, slice(width(parts[:i]), width(parts[: i + 1]))) for i, part in enumerate(parts)]


class Embodiment(Schema):
    robot: str
    fps: PositiveFloat
    cameras: tuple[Camera, ...]
    state: Parts
    action: Parts = Field(min_length=1)
    ALWAYS_STORED = ()

    def misfits(self, robot: "Embodiment") -> list[str]:
        """Why a policy that expects this embodiment cannot drive `robot`. Empty if it can."""
        found = []
        if self.robot != robot.robot:
            found.append(f"the robot is {self.robot} against {robot.robot}")
        if not np.isclose(self.fps, robot.fps, rtol=1e-3):
            found.append(f"the rate is {self.fps:g} Hz against {robot.fps:g} Hz")
        if not set(self.cameras) <= set(robot.cameras):
            ours, theirs = (", ".join(f"{c.name} ({c.view})" for c in e.cameras) for e in (self, robot))
            found.append(f"the cameras are {ours} against {theirs or 'none'}")
        for kind, mine, other in (("state", self.state, robot.state), ("action", self.action, robot.action)):
            if len(mine) != len(other) or not all(map(_convertible, mine, other)):
                ours, theirs = (" + ".join(map(str, parts)) or "empty" for parts in (mine, other))
                found.append(f"the {kind} is {ours} against {theirs}")
        return found


def _convertible(a: Part, b: Part) -> bool:
    if (a.size, a.meaning, a.rotation) != (b.size, b.meaning, b.rotation):
        return False
    if a.open is not None or b.open is not None:
        return a.open is not None and b.open is not None
    return a.unit == b.unit


@dataclass(frozen=True)
class Affine:
    """`values * scale + offset`, column by column."""

    scale: np.ndarray
    offset: np.ndarray

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return (values * self.scale + self.offset).astype(np.float32)

    def inverse(self, values: np.ndarray) -> np.ndarray:
        return ((values - self.offset) / self.scale).astype(np.float32)


def gripper_conversion(source: Parts, target: Parts) -> Affine:
    """Takes each gripper from its sense in `source` to its sense in `target`, and leaves the rest."""
    scale, offset = np.ones(width(source)), np.zeros(width(source))
    for (old, where), new in zip(columns(source), target, strict=True):
        if old.open is None or old.closed is None or new.open is None or new.closed is None:
            continue
        scale[where] = (new.open - new.closed) / (old.open - old.closed)
        offset[where] = new.closed - old.closed * scale[where]
    return Affine(scale, offset)


@dataclass(frozen=True)
class Observation:
    """What a robot senses at one instant."""

    pictures: Mapping[str, np.ndarray]  # RGB uint8 [height, width, 3], by camera
    state: np.ndarray


@dataclass(frozen=True)
class Situation:
    """What a policy is told about one episode when it is asked for actions."""

    task: str
    history: Sequence[Observation]  # oldest first; the last is now
    seed: int  # of the episode
    step: int  # with the seed, it fixes the policy's noise
