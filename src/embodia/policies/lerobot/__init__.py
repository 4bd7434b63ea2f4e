"""This package trains and runs LeRobot's own policies, such as ACT and SmolVLA, with their processors."""

from embodia.policies.lerobot.settings import LeRobotSettings

__all__ = ["LeRobotSettings"]
