"""LeRobot's own policies, with their own processors, behind our protocol."""

from embodia.policies.lerobot.settings import LeRobotSettings

__all__ = ["LeRobotSettings"]
