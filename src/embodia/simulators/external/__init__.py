"""This package runs a simulator in another Python environment, whose packages need not suit Embodia's."""

from embodia.simulators.external.process import ExternalProcess, Installation

__all__ = ["ExternalProcess", "Installation"]
