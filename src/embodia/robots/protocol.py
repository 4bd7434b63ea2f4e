"""This module defines what `embodia drive` asks of a robot."""

from typing import Protocol

import numpy as np

from embodia.embodiment import Observation, Parts
from embodia.errors import Unfinished


class RobotFault(Unfinished):
    """This error means that a robot, a camera or a teleoperator stopped working."""


class Robot(Protocol):
    """A robot senses and acts in the columns of a policy's embodiment. Building one moves nothing."""

    is_simulated: bool  # its time passes only when it gets an action
    action_parts: Parts  # the embodiment's, with meanings for the columns that only the robot knows
    pose: np.ndarray  # the action that would keep it where it was last observed, with NaN where unknown
    success: bool | None  # whether the episode's task is solved, or None if only a person can tell

    @property
    def is_over(self) -> bool:
        """Whether the robot will take no more actions in this episode."""

    def connect(self) -> None:
        """Open the motors and cameras, or start the simulator. Raise `InputError` if that fails."""

    def start(self, seed: int) -> str | None:
        """Begin an episode, and return its instruction if the robot has one. A real scene is set by hand."""

    def observe(self) -> Observation:
        """Return what the robot senses now, in arrays that it will not change again."""

    def send(self, action: np.ndarray) -> np.ndarray:
        """Carry out an action, [action_dim], and return it as the robot's own limits left it."""

    def hold(self, pose: np.ndarray | None) -> None:
        """Keep still for a step: in the robot's own way if it has one, and otherwise by sending `pose`."""

    def close(self) -> None:
        """Let go of the devices, whether or not they were all opened."""
