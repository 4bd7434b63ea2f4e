"""This package holds GR00T N1.5, as a plug-in that uses only the public policy protocol."""

from embodia.policies.groot.settings import GrootSettings

__all__ = ["GrootSettings"]
