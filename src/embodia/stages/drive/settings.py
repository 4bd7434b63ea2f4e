"""This module defines the settings of a drive, which come from --robot, --teleop and --set."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import Field, PositiveFloat

from embodia.errors import InputError
from embodia.platform.config import settings
from embodia.policies.planning_settings import LiveAskingSettings
from embodia.realtime.controller import TIMEOUT
from embodia.realtime.limits import LimitSettings
from embodia.robots.matching import Matching
from embodia.schema import Schema

_FILE_SUFFIXES = (".yaml", ".yml", ".json")


class DriveSettings(Schema):
    """These settings describe the robot, and how it is driven."""

    robot: dict[str, Any]
    """These keys describe the robot. They are the ones that LeRobot's commands take after `--robot.`, such as
    `type`, `port`, `id` and `cameras`. A `type` of the form `SIMULATOR:TASK` names a simulator instead, and
    then takes no other key."""
    teleop: dict[str, Any] = Field(default_factory=dict)
    """These keys describe a teleoperator, such as a leader arm, with which you can take over from the policy.
    They are the ones that LeRobot's commands take after `--teleop.`."""
    simulator: dict[str, Any] = Field(default_factory=dict)
    """These are the options of a simulator that stands in for the robot, as in a suite."""
    match: Matching = Matching()
    """This section pairs the policy's columns and cameras with the robot's, where their names do not."""
    limits: LimitSettings = LimitSettings()
    """This section replaces the limits on actions, which by default come from the training data."""
    planner: LiveAskingSettings = LiveAskingSettings()
    """This section says how the planner of `--planner` is asked."""
    jpeg: bool = False
    """If true, pictures go to a policy behind `embodia serve` as JPEG files, which suits a slow network."""
    seconds: PositiveFloat | None = None
    """An episode lasts at most this many seconds, but a correction under way is not cut off. By default a
    robot gets 60, and a simulator keeps its own limit."""
    timeout: PositiveFloat = TIMEOUT
    """After this many seconds without an answer, the policy counts as gone. The robot then holds still, and
    the drive stops."""
    seed: int = Field(1_000_000, ge=0, lt=2**31)
    """This is the seed of the first episode, and later ones count up from it. It fixes the policy's noise, a
    simulator's scenes and the order of blind trials."""

    @property
    def robot_type(self) -> str:
        """LeRobot's type of the robot, or SIMULATOR:TASK."""
        return str(self.robot.get("type"))

    @property
    def is_simulated(self) -> bool:
        """Whether one of Embodia's simulators stands in for the robot."""
        return ":" in self.robot_type


def load_settings(robot: str, teleop: str | None, overrides: Mapping[str, Any]) -> DriveSettings:
    """Read --robot, which is a type or a file. A file holds all settings, or only the robot's own keys."""
    path = Path(robot).expanduser()
    is_file = path.suffix.lower() in _FILE_SUFFIXES
    values = settings.read(path)[0] if is_file else {"type": robot}
    if "robot" not in values:
        values = {"robot": values}
    flags = {"teleop.type": teleop} if teleop else {}
    origin = str(path) if is_file else "The settings of the drive"
    loaded = settings.validate(values, {**overrides, **flags}, DriveSettings, lambda _: origin)
    if "type" not in loaded.robot:
        raise InputError(f"{path} names no robot. Add its `type`, such as so101_follower.")
    if loaded.is_simulated and (loaded.teleop or len(loaded.robot) > 1):
        raise InputError(f"{loaded.robot_type} takes simulator.KEY settings, and no robot.KEY or --teleop.")
    return loaded
