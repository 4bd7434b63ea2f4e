"""RoboTwin 2. It needs its own Python and packages, so it runs in a process of its own."""

from embodia.simulators.robotwin.simulator import RoboTwin

__all__ = ["RoboTwin"]
