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

    robot: dict[str, Any]  # LeRobot's keys. A `type` of the form SIMULATOR:TASK names a simulator instead
    teleop: dict[str, Any] = Field(default_factory=dict)  # LeRobot's keys
    simulator: dict[str, Any] = Field(default_factory=dict)  # its options, as in a suite
    match: Matching = Matching()
    limits: LimitSettings = LimitSettings()
    planner: LiveAskingSettings = LiveAskingSettings()  # these hold if there is --planner
    jpeg: bool = False  # pictures go to `embodia serve` as JPEG, for a slow network
    seconds: PositiveFloat | None = None  # an episode's longest time. A simulator has a limit of its own
    timeout: PositiveFloat = TIMEOUT  # seconds without an answer, after which a policy counts as gone
    seed: int = Field(1_000_000, ge=0, lt=2**31)  # of the first episode, as in a suite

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
