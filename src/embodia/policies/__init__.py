"""This package holds the protocols that a policy implements, and the built-in policies."""

from embodia.policies.protocols import (
    Exported,
    Policy,
    PolicySettings,
    PolicySpec,
    Precision,
    Robot,
    parse_settings,
    policy_types,
)
from embodia.policies.unit import Unit
from embodia.policies.world_model import ChunkPrediction, ChunkRequest, PredictionMode, WorldModel

__all__ = [
    "ChunkPrediction",
    "ChunkRequest",
    "Exported",
    "Policy",
    "PolicySettings",
    "PolicySpec",
    "Precision",
    "PredictionMode",
    "Robot",
    "Unit",
    "WorldModel",
    "parse_settings",
    "policy_types",
]
