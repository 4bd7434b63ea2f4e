"""This package runs RoboTwin 2, in a process of its own because it needs its own Python and packages."""

from embodia.simulators.robotwin.simulator import RoboTwin

__all__ = ["RoboTwin"]
