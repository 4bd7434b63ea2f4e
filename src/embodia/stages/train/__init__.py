"""This package holds the train stage, and starts and watches its ranks."""

from embodia.stages.train.stage import Train

__all__ = ["Train"]
