"""This package holds the protocols that a policy implements, and the built-in policies."""

from embodia.policies.protocols import (
    Exported,
    Policy,
    PolicySettings,
    PolicySpec,
    Robot,
    Unit,
    parse_settings,
)

__all__ = ["Exported", "Policy", "PolicySettings", "PolicySpec", "Robot", "Unit", "parse_settings"]
