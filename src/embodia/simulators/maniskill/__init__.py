"""ManiSkill 3: any registered task, and the same tasks with DROID's embodiment."""

from embodia.simulators.maniskill.droid import ManiSkillDroid
from embodia.simulators.maniskill.simulator import ManiSkill

__all__ = ["ManiSkill", "ManiSkillDroid"]
