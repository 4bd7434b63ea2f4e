"""This package trains and runs a vision-language model of transformers as a planner."""

from embodia.policies.vlm.settings import VlmSettings

__all__ = ["VlmSettings"]
