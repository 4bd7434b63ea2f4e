"""This package holds the eval stage."""

from embodia.stages.evaluate.on_data import EvaluateOnData
from embodia.stages.evaluate.on_trials import EvaluateTrials
from embodia.stages.evaluate.stage import Evaluate

__all__ = ["Evaluate", "EvaluateOnData", "EvaluateTrials"]
