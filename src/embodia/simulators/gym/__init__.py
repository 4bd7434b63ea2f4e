"""This package runs any Gymnasium or LeRobot environment, with a card for what its numbers mean."""

from embodia.simulators.gym.simulator import Gym

__all__ = ["Gym"]
