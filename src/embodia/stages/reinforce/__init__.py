"""This package holds the reinforce stage, which runs on the launcher of the train stage."""

from embodia.stages.reinforce.stage import Reinforce

__all__ = ["Reinforce"]
