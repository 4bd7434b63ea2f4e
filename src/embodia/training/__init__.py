"""This package trains a policy on every rank of a job. It knows the policy protocol, and no model."""

from embodia.training.objective import Imitation, Objective, ObjectiveSettings
from embodia.training.source import SampleSource

__all__ = ["Imitation", "Objective", "ObjectiveSettings", "SampleSource"]
