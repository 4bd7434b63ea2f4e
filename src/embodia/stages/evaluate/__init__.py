"""This package holds the eval stage."""

from embodia.stages.evaluate.stage import Evaluate

__all__ = ["Evaluate"]
