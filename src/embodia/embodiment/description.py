"""This module defines the embodiment, and compares a policy's with a robot's."""

from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
from pydantic import Field, PositiveFloat

from embodia.embodiment.cameras import Camera, Orientation
from embodia.embodiment.conversions import is_alike, is_convertible, why_not_converted
from embodia.embodiment.parts import Parts, list_parts
from embodia.schema import Schema


class Embodiment(Schema):
    """An embodiment says what a robot senses, which commands it takes, and how often.

    A state or an action is a float32 vector that holds its parts side by side, in the order given here.
    """

    robot: str  # the name of the hardware, such as "panda"
    fps: PositiveFloat  # frames, and so actions, per second
    cameras: tuple[Camera, ...]  # each camera that the robot has
    state: Parts  # empty if the robot reports no state
    action: Parts = Field(min_length=1)  # what the robot is commanded at each frame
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
        fits = is_convertible if converted else is_alike
        vectors = {"state": (self.state, robot.state), "action": (self.action, robot.action)}
        for kind, (expected, actual) in vectors.items():
            if len(expected) != len(actual) or not all(map(fits, expected, actual)):
                cause = why_not_converted(expected, actual) if converted else ""
                reasons.append(f"the {kind} is {list_parts(expected)} against {list_parts(actual)}{cause}")
        return reasons


def _list_cameras(cameras: Sequence[Camera]) -> str:
    return ", ".join(f"{camera.name} ({camera.view})" for camera in cameras)
