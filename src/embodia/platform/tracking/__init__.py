"""This package records runs, data sets and model versions in MLflow."""

from embodia.platform.tracking.delivery import outboxes
from embodia.platform.tracking.runs import Run, catch_up, run

__all__ = ["Run", "catch_up", "outboxes", "run"]
