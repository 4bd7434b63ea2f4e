"""This package runs policies in simulators, and collects their trajectories."""

from embodia.rollout.loop import collect
from embodia.rollout.trajectory import Trajectory

__all__ = ["Trajectory", "collect"]
