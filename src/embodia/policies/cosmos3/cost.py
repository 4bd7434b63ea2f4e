"""This module counts the tokens and the floating-point operations (FLOPs) of one sample."""

import copy
import math

import torch
from torch.utils.flop_counter import FlopCounterMode

from embodia.arithmetic import ceil_div
from embodia.policies.cosmos3.model.architecture import Architecture
from embodia.policies.cosmos3.model.vae import VideoEncoder
from embodia.policies.cosmos3.transforms.transform import Transform

_FLOPS_WORTH_COMPILING = 1e11  # for one clip through the VAE


def video_tokens(arch: Architecture, transform: Transform) -> int:
    """Count a sample's patches of video latents. Its other tokens are its rows."""
    frames, *sides = transform.latent_shape
    return frames * math.prod(ceil_div(side, arch.latent_patch_size) for side in sides)


def present_tokens(arch: Architecture, transform: Transform) -> int:
    """Count a sample's tokens without those of its future frames."""
    return video_tokens(arch, transform) // transform.latent_shape[0] + transform.row_count


def _forward_flops(arch: Architecture, queries: int, keys: float) -> tuple[float, float]:
    """Return the FLOPs of all layers' forward pass: those in the projections, and those in attention."""
    mlp_matrices = 3 if arch.gated else 2
    projected_size = 2 * arch.query_size + 2 * arch.key_size + mlp_matrices * arch.intermediate_size
    per_weight = 2 * arch.num_hidden_layers * queries  # a multiplication and an addition
    projections = per_weight * arch.hidden_size * projected_size
    attention = per_weight * 2 * keys * arch.query_size
    return projections, attention


def generator_flops(arch: Architecture, tokens: int, prompt: int, lora: bool, isolated: int = 0) -> float:
    """Return the FLOPs of the generator's forward and backward pass, with a prompt of `prompt` tokens.

    The backward pass costs two forward passes, or only one in a matrix that LoRA leaves frozen. So many
    tokens as `isolated` says do not attend to the others.
    """
    mean_keys = prompt + tokens - isolated * (tokens - isolated) / tokens
    projections, attention = _forward_flops(arch, tokens, mean_keys)
    return (2 if lora else 3) * projections + 3 * attention


def reasoner_flops(arch: Architecture, prompt: int) -> float:
    """Return the FLOPs of reading a prompt of `prompt` tokens. A causal token sees half of it on average."""
    return sum(_forward_flops(arch, prompt, prompt / 2))


def repays_compiling(flops_per_clip: float, latents_are_cached: bool) -> bool:
    """Tell whether to compile the VAE.

    The exception is a VAE far smaller than NVIDIA's, which fills the cache before the compiler would finish.
    """
    return not latents_are_cached or flops_per_clip > _FLOPS_WORTH_COMPILING


def encoder_flops(encoder: VideoEncoder, transform: Transform) -> float:
    """Count the FLOPs of encoding one clip, by running a copy of the VAE on the meta device."""
    clip = torch.empty(1, transform.chunk + 1, 3, *transform.canvas.size, dtype=torch.uint8, device="meta")
    with FlopCounterMode(display=False) as counter:
        copy.deepcopy(encoder).to("meta")(clip)
    return counter.get_total_flops()
