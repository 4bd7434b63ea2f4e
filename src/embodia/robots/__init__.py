"""This package holds the robots that `embodia drive` moves: those of LeRobot, and simulated ones."""

from embodia.robots.protocol import Robot, RobotFault

__all__ = ["Robot", "RobotFault"]
