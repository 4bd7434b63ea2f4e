"""NVIDIA's Cosmos3 as a robot policy: a frozen reasoner, and a generator that denoises video and actions."""

from embodia.policies.cosmos3.settings import Cosmos3Settings

__all__ = ["Cosmos3Settings"]
