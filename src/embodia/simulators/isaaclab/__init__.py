"""This package runs Isaac Lab 3, in a process of its own because it pins its own torch and transformers."""

from embodia.simulators.isaaclab.simulator import IsaacLab

__all__ = ["IsaacLab"]
