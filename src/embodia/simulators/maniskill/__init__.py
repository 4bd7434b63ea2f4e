"""This package runs any registered task of ManiSkill 3, with its own robot or with DROID's embodiment."""

from embodia.simulators.maniskill.droid import ManiSkillDroid
from embodia.simulators.maniskill.simulator import ManiSkill

__all__ = ["ManiSkill", "ManiSkillDroid"]
