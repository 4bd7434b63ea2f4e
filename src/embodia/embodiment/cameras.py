"""This module describes a robot's cameras, and how their pictures lie."""

from typing import ClassVar, Literal

import numpy as np
from pydantic import Field

from embodia.schema import Schema

# An orientation says how pictures lie. `upside_down` has the rows reversed, as OpenGL renders, and `mirrored`
# has the columns reversed. A half turn of LIBERO's renderings, as NVIDIA and LeRobot make, is `mirrored`.
Orientation = Literal["upright", "upside_down", "mirrored", "rotated_180"]
REVERSED_AXES: dict[Orientation, frozenset[int]] = {
    "upright": frozenset(),
    "upside_down": frozenset({0}),
    "mirrored": frozenset({1}),
    "rotated_180": frozenset({0, 1}),
}


class Camera(Schema):
    """A camera is one of a robot's sources of RGB pictures."""

    name: str = Field(pattern=r"^\w[\w.-]*$")
    """The name under which data sets and policies know the camera. It also names the folder of the camera's
    videos, so it may hold only letters, digits, `_`, `.` and `-`.
    """

    view: Literal["exterior", "wrist", "head"] = "exterior"
    """Where the camera is mounted: apart from the robot (`exterior`), on an arm (`wrist`), or on the robot's
    head (`head`).
    """

    # None is never written, so that files and hashes from before this key stay as they were.
    orientation: Orientation | None = Field(default=None, exclude_if=lambda value: value is None)
    """How the pictures lie: `upside_down` has the rows reversed, `mirrored` the columns, and `rotated_180`
    both. In a card, this describes the recorded pictures, before `rotate` and `flip`. None means that it is
    not known.
    """

    ALWAYS_STORED: ClassVar[tuple[str, ...]] = ("view",)


def flipped(picture: np.ndarray, given: Orientation, wanted: Orientation) -> np.ndarray:
    """Return a picture, [height, width, 3], that lies as `given` so that it lies as `wanted`."""
    return np.ascontiguousarray(np.flip(picture, tuple(REVERSED_AXES[given] ^ REVERSED_AXES[wanted])))
