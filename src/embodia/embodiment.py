"""This module describes what a robot's pictures, states and actions mean.

The description, an `Embodiment`, travels with every data set, checkpoint and simulator. That is how Embodia
can tell whether a policy fits a robot.
"""

import math
import re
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
# `euler_xyz` turns about fixed axes, and `rot6d` is the first two columns of the rotation matrix.
RotationForm = Literal["euler_xyz", "axis_angle", "quat_xyzw", "quat_wxyz", "rot6d"]
ROTATION_SIZES = {"euler_xyz": 3, "axis_angle": 3, "quat_xyzw": 4, "quat_wxyz": 4, "rot6d": 6}
# An orientation says how pictures lie. `upside_down` has the rows reversed, as OpenGL renders, and `mirrored`
# has the columns reversed. A half turn of LIBERO's renderings, as NVIDIA and LeRobot make, is `mirrored`.
Orientation = Literal["upright", "upside_down", "mirrored", "rotated_180"]
REVERSED_AXES: dict[Orientation, frozenset[int]] = {
    "upright": frozenset(),
    "upside_down": frozenset({0}),
    "mirrored": frozenset({1}),
    "rotated_180": frozenset({0, 1}),
}

# These are the units that are converted, each with its size in the first of its table.
_LENGTHS = {"m": 1.0, "cm": 0.01, "mm": 0.001}
_ANGLES = dict.fromkeys(("rad", "radian", "radians"), 1.0)
_ANGLES |= dict.fromkeys(("deg", "degree", "degrees", "°"), math.pi / 180)
_PER_SECOND = "/s"
_NO_UNIT = ("1", "unknown")  # as the unit of a quaternion or of `rot6d`
_SCALED_UNIT = re.compile(r"-?[\d.]+ \S+")  # such as "0.05 m", which is that of a controller's command


class Camera(Schema):
    """A camera is one of a robot's sources of RGB pictures."""

    name: str = Field(pattern=r"^\w[\w.-]*$")  # restricted, because it becomes a folder's name
    view: Literal["exterior", "wrist", "head"] = "exterior"  # where it is mounted
    # None means that nobody has said. It is never written, so that files and hashes without the key stay.
    orientation: Orientation | None = Field(default=None, exclude_if=lambda value: value is None)
    ALWAYS_STORED: ClassVar[tuple[str, ...]] = ("view",)


class Part(Schema):
    """A part is a run of neighbouring columns of a state or an action that mean one thing.

    The seven joint angles of an arm are one part, for example, and its gripper is another.
    """

    name: str
    size: PositiveInt  # the number of columns
    meaning: Meaning
    unit: str = "unknown"  # such as "rad", "mm" or "deg/s", or "0.05 m" for a scaled command
    rotation: RotationForm | None = None  # required for `rotation` and `rotation_delta`, and only for them
    open: float | None = None  # a gripper's value when it is fully open
    closed: float | None = None  # a gripper's value when it is fully closed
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


class Embodiment(Schema):
    """An embodiment says what a robot senses, which commands it takes, and how often.

    A state or an action is a float32 vector that holds its parts side by side, in the order given here.
    """

    robot: str  # the name of the hardware, such as "panda"
    fps: PositiveFloat  # frames, and so actions, per second
    cameras: tuple[Camera, ...]
    state: Parts  # empty if the robot reports no state
    action: Parts = Field(min_length=1)
    ALWAYS_STORED = ()

    @property
    def orientations(self) -> dict[str, Orientation]:
        """The orientation of each camera that states one, by its name."""
        return {camera.name: camera.orientation for camera in self.cameras if camera.orientation}

    @property
    def unoriented(self) -> Self:
        """This embodiment without any orientation, as version 0.1.0 stored it."""
        cameras = tuple(Camera(name=camera.name, view=camera.view) for camera in self.cameras)
        return self.model_copy(update={"cameras": cameras})

    def with_orientations(self, orientations: Mapping[str, Orientation]) -> Self:
        """Return this embodiment with `orientations`, by camera, for the cameras that state none."""
        cameras = tuple(
            camera.model_copy(update={"orientation": camera.orientation or orientations.get(camera.name)})
            for camera in self.cameras
        )
        return self.model_copy(update={"cameras": cameras})

    def flips(self, robot: "Embodiment") -> dict[str, tuple[Orientation, Orientation]]:
        """Return the robot's orientation and this one, for each camera whose pictures must be flipped.

        A robot that states none is taken as upright. A policy that states none gets pictures as they come.
        """
        pairs: dict[str, tuple[Orientation, Orientation]] = {
            name: (robot.orientations.get(name, "upright"), wanted)
            for name, wanted in self.orientations.items()
        }
        return {name: (given, wanted) for name, (given, wanted) in pairs.items() if given != wanted}

    def misfits(self, robot: "Embodiment", *, converted: bool = False) -> list[str]:
        """List the reasons why a policy that expects this embodiment cannot drive `robot`.

        The list is empty if it can. The robot may have more cameras than the policy uses, other names for
        its parts, and other values for an open and a closed gripper. With `converted`, it may also differ in
        whatever else `policies.conversion` changes exactly: units, rotation forms and orientations.
        """
        reasons = []
        if self.robot != robot.robot:
            reasons.append(f"the robot is {self.robot} against {robot.robot}")
        if not np.isclose(self.fps, robot.fps, rtol=1e-3):
            reasons.append(f"the rate is {self.fps:g} Hz against {robot.fps:g} Hz")
        if not set(self.unoriented.cameras) <= set(robot.unoriented.cameras):
            offered = _list_cameras(robot.cameras) or "none"
            reasons.append(f"the cameras are {_list_cameras(self.cameras)} against {offered}")
        elif not converted:
            for name, (given, wanted) in self.flips(robot).items():
                reasons.append(f"the pictures of {name} are {wanted} against {given}")
        fits = is_convertible if converted else _is_alike
        vectors = {"state": (self.state, robot.state), "action": (self.action, robot.action)}
        for kind, (expected, actual) in vectors.items():
            if len(expected) != len(actual) or not all(map(fits, expected, actual)):
                cause = _why_not_converted(expected, actual) if converted else ""
                reasons.append(f"the {kind} is {list_parts(expected)} against {list_parts(actual)}{cause}")
        return reasons


def flipped(picture: np.ndarray, given: Orientation, wanted: Orientation) -> np.ndarray:
    """Return a picture, [height, width, 3], that lies as `given` so that it lies as `wanted`."""
    return np.ascontiguousarray(np.flip(picture, tuple(REVERSED_AXES[given] ^ REVERSED_AXES[wanted])))


def _list_cameras(cameras: Sequence[Camera]) -> str:
    return ", ".join(f"{camera.name} ({camera.view})" for camera in cameras)


def list_parts(parts: Parts) -> str:
    """Describe a state or an action in a message."""
    return " + ".join(map(str, parts)) or "empty"


def _is_alike(a: Part, b: Part) -> bool:
    """Tell whether two parts hold the same quantity, up to what `gripper_conversion` can change."""
    if (a.size, a.meaning, a.rotation) != (b.size, b.meaning, b.rotation):
        return False
    if a.open is not None or b.open is not None:
        return a.open is not None and b.open is not None
    return a.unit == b.unit


def is_convertible(a: Part, b: Part) -> bool:
    """Tell whether the values of one part can be turned exactly into those of the other."""
    if _is_alike(a, b):
        return True
    if a.meaning != b.meaning or a.open is not None or b.open is not None:
        return False
    if not a.rotation:
        return a.size == b.size and unit_ratio(a.unit, b.unit) is not None
    if all(part.unit in _ANGLES or (part.unit in _NO_UNIT and not part.has_unit) for part in (a, b)):
        return True
    if a.unit != b.unit:
        return False
    # One scale on both sides stretches the angle about the axis, which commutes with all but Euler's form.
    is_scaled = a.unit.endswith(" rad") and "euler_xyz" not in (a.rotation, b.rotation)
    return is_scaled or not (a.has_unit or b.has_unit)


def unit_ratio(source: str, target: str) -> float | None:
    """Return the factor that takes values from one unit to another, or None if they are not converted."""
    if source.endswith(_PER_SECOND) != target.endswith(_PER_SECOND):
        return None
    source = source.removesuffix(_PER_SECOND)
    target = target.removesuffix(_PER_SECOND)
    for sizes in (_LENGTHS, _ANGLES):
        if source in sizes and target in sizes:
            return sizes[source] / sizes[target]
    return None


def _why_not_converted(expected: Parts, actual: Parts) -> str:
    """Return a clause that names the first part which means the same on both sides, and still differs."""
    for a, b in zip(expected, actual, strict=False):
        if a.meaning != b.meaning or (a.size != b.size and not a.rotation):
            break
        if is_convertible(a, b):
            continue
        if (a.open is None) != (b.open is None):
            return f", and only one says when {a.name} is open and closed"
        if any(_SCALED_UNIT.fullmatch(part.unit) for part in (a, b)):
            return f", and {a.name} is a scaled command, which is not converted"
        return f", and no exact conversion is known for {a.name} between the units {a.unit} and {b.unit}"
    return ""


@dataclass(frozen=True)
class Affine:
    """An affine map takes `values`, [..., width], to float32 `values * scale + offset`."""

    scale: np.ndarray  # [width]
    offset: np.ndarray  # [width]

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return (values * self.scale + self.offset).astype(np.float32)

    def inverse(self, values: np.ndarray) -> np.ndarray:
        """Undo the map."""
        return ((values - self.offset) / self.scale).astype(np.float32)


def gripper_conversion(source: Parts, target: Parts) -> Affine:
    """Return the map that takes each gripper's open and closed values in `source` to those in `target`.

    It leaves all other columns as they are, and so too a gripper whose values are unknown on either side.
    """
    scale = np.ones(width(source))
    offset = np.zeros(width(source))
    for (old, where), new in zip(columns(source), target, strict=True):
        if old.open is None or old.closed is None or new.open is None or new.closed is None:
            continue
        scale[where] = (new.open - new.closed) / (old.open - old.closed)
        offset[where] = new.closed - old.closed * scale[where]
    return Affine(scale, offset)


@dataclass(frozen=True)
class Observation:
    """An observation is what a robot senses at one instant."""

    pictures: Mapping[str, np.ndarray]  # RGB uint8 [height, width, 3], by the camera's name
    state: np.ndarray  # [state_dim], in the order and the units of the embodiment's `state`


@dataclass(frozen=True)
class Situation:
    """A situation is what a policy is told about one episode when it is asked for actions."""

    task: str  # the instruction, in words
    history: Sequence[Observation]  # oldest first, so the last one is the present
    seed: int  # the episode's seed
    step: int  # how many actions the episode has executed. With the seed, it fixes the policy's noise
    # These two serve real-time chunking, which joins the new chunk to the one that is playing. A policy may
    # ignore them. Either way, the first row of its answer is for the present step.
    previous_actions: np.ndarray | None = None  # that chunk from the present step on, [steps, action_dim]
    delay: int = 0  # how many of those actions the robot will execute before the answer arrives
