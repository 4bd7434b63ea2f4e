"""This package trains and runs RDT, the Robotics Diffusion Transformer. It imports only public names."""

from embodia.policies.rdt.settings import RdtSettings

__all__ = ["RdtSettings"]
