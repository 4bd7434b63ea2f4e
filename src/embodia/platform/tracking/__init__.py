"""This package records runs, data sets and model versions in MLflow."""

from embodia.platform.tracking.runs import Run, catch_up, flatten, outboxes, run

__all__ = ["Run", "catch_up", "flatten", "outboxes", "run"]
