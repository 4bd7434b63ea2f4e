"""This package trains and runs NVIDIA's Cosmos3 as a robot policy.

Cosmos3 is a mixture of transformers with two sets of weights in each layer. The reasoner reads the prompt and
stays frozen. The generator denoises a chunk of video latents and actions together, and is the half to train.
"""

from embodia.policies.cosmos3.settings import Cosmos3Settings

__all__ = ["Cosmos3Settings"]
