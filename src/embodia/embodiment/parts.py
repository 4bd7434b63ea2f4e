"""This module describes the parts that make up a robot's state or action."""

from typing import ClassVar, Literal, Self

from pydantic import PositiveInt, model_validator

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


class Part(Schema):
    """A part is a run of neighbouring columns of a state or an action that mean one thing.

    The seven joint angles of an arm are one part, for example, and its gripper is another.
    """

    name: str
    """A name for the part, such as `arm`. Plots show it, and `--set` reaches the part by it, as in `--set
    action.arm.unit=deg`.
    """

    size: PositiveInt
    """The number of columns. A card may leave it out if it gives `names`."""

    meaning: Meaning
    """What the columns hold. The `joint_` meanings are of joints, and `position` and `rotation` are
    Cartesian, such as a hand's pose. A `_delta` is a change for one step, and `other` is anything else.
    """

    unit: str = "unknown"
    """The unit of the values, such as `rad`, `mm` or `deg/s`, or `0.05 m` for a command that a controller
    scales. `ingest` stores the values as they are, and tells you if the unit is `unknown`.
    """

    rotation: RotationForm | None = None
    """The form of a `rotation` or `rotation_delta`, which needs this key, while no other meaning may have it.
    `euler_xyz` turns about fixed axes, `axis_angle` is a rotation vector, and `rot6d` is the first two
    columns of the rotation matrix.
    """

    open: float | None = None
    """A gripper's value when it is fully open. Give both `open` and `closed`, or neither if you do not know
    them.
    """

    closed: float | None = None
    """A gripper's value when it is fully closed."""

    ALWAYS_STORED: ClassVar[tuple[str, ...]] = ("unit", "rotation", "open", "closed")

    @model_validator(mode="after")
    def _check_keys_fit_meaning(self) -> Self:
        if self.meaning.startswith("rotation") != (self.rotation is not None):
            raise ValueError("a rotation, and nothing else, needs its form in the key `rotation`")
        if self.rotation and self.size != ROTATION_SIZES[self.rotation]:
            raise ValueError(f"{self.rotation} has {ROTATION_SIZES[self.rotation]} values, not {self.size}")
        if self.open is not None or self.closed is not None:
            if self.meaning != "gripper":
                raise ValueError("only a gripper has `open` and `closed`")
            if self.open is None or self.closed is None or self.open == self.closed:
                raise ValueError("a gripper needs both `open` and `closed`, with different values")
        return self

    @property
    def has_unit(self) -> bool:
        """Whether the values scale with the unit. Those of a quaternion or of `rot6d` do not."""
        return self.rotation in (None, "euler_xyz", "axis_angle")

    @property
    def convention(self) -> str:
        """The rotation form, and the unit or a gripper's values, in words."""
        scale = self.unit if self.open is None else f"{self.open:g} open, {self.closed:g} closed"
        return ", ".join(filter(None, [self.rotation, scale]))

    def __str__(self) -> str:
        return f"{self.size} {self.meaning} ({self.convention})"


Parts = tuple[Part, ...]


def width(parts: Parts) -> int:
    """Return the number of columns in a vector that is made of `parts`."""
    return sum(part.size for part in parts)


def columns(parts: Parts) -> list[tuple[Part, slice]]:
    """Return each part with the slice of the vector that it takes up."""
    located = []
    start = 0
    for part in parts:
        located.append((part, slice(start, start + part.size)))
        start += part.size
    return located


def list_parts(parts: Parts) -> str:
    """Describe a state or an action in a message."""
    return " + ".join(map(str, parts)) or "empty"
