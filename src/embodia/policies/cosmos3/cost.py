"""Tokens and operations, computed from the sizes."""

import copy
import math

import torch
from torch.utils.flop_counter import FlopCounterMode

from embodia.policies.cosmos3.model.architecture import Architecture
from embodia.policies.cosmos3.model.vae import VideoEncoder
from embodia.policies.cosmos3.transforms.transform import Transform


def tokens(arch: Architecture, transform: Transform) -> int:
    frames, *sides = transform.latent_shape
    return frames * math.prod(-(-side // arch.latent_patch_size) for side in sides) + transform.row_count


def _layer_flops(arch: Architecture, queries: int, keys: float) -> tuple[float, float]:
    """Of the forward pass of all layers: in the projections, and in attention."""
    widths = 2 * arch.query_size + 2 * arch.key_size + (2 + arch.gated) * arch.intermediate_size
    each = 2 * arch.num_hidden_layers * queries
    return each * arch.hidden_size * widths, each * 2 * keys * arch.query_size


def generator_flops(arch: Architecture, tokens: int, prompt: int, lora: bool) -> float:
    """Forward and backward. A frozen matrix needs no gradient of its own."""
    projections, attention = _layer_flops(arch, tokens, tokens + prompt)
    return (2 if lora else 3) * projections + 3 * attention


def reasoner_flops(arch: Architecture, prompt: int) -> float:
    return sum(_layer_flops(arch, prompt, prompt / 2))


def repays_compiling(flops_per_clip: float, latents_are_cached: bool) -> bool:
    """Tell whether to compile the VAE. Only one far smaller than NVIDIA's is done before the compiler is."""
    return not latents_are_cached or flops_per_clip > 1e11


def encoder_flops(encoder: VideoEncoder, transform: Transform) -> float:
    clip = torch.empty(1, transform.chunk + 1, 3, *transform.canvas.size, dtype=torch.uint8, device="meta")
    with FlopCounterMode(display=False) as counter:
        copy.deepcopy(encoder).to("meta")(clip)
    return counter.get_total_flops()
