"""ManiSkill 3: a Panda under end-effector position control, seen by one camera."""

from embodia.simulators.maniskill.simulator import ManiSkill

__all__ = ["ManiSkill"]
