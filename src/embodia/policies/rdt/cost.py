"""This module estimates what training RDT costs, from its sizes alone."""

import math
from typing import Any

import torch
from transformers import SiglipVisionModel

from embodia.policies.rdt.architecture import LEADING_TOKENS, SLOTS, Architecture
from embodia.policies.rdt.model import Rdt, adaptor_depth
from embodia.policies.rdt.vision import PICTURES_PER_BATCH
from embodia.policies.workload import SampleCost, UnitShapes, Workload

TYPICAL_TEXT_TOKENS = 16
_FP32_BYTES = 4
_WITH_BACKWARD = 3  # the backward pass costs two forward passes


def training_flops(arch: Architecture, text_tokens: int) -> float:
    """Count one sample's operations in the network, forward and backward."""
    size = arch.rdt.hidden_size
    tokens = LEADING_TOKENS + arch.pred_horizon

    def adaptor(name: str, in_size: int) -> int:
        return size * (in_size + (adaptor_depth(name) - 1) * size)

    # These are multiplications, each of which comes with an addition.
    seen = _mean_condition_tokens(arch, text_tokens)
    block = size * size * (8 * tokens + 2 * seen) + 2 * size * tokens * (tokens + seen)
    outside = (
        text_tokens * adaptor(arch.lang_adaptor, arch.lang_token_dim)
        + arch.img_cond_len * adaptor(arch.img_adaptor, arch.img_token_dim)
        + (1 + arch.pred_horizon) * adaptor(arch.state_adaptor, 2 * SLOTS)
        + arch.pred_horizon * size * (size + SLOTS)
    )
    return _WITH_BACKWARD * 2 * (arch.rdt.depth * block + outside)


def vision_flops(config: Any) -> float:
    """Count the operations of encoding one picture."""
    size = config.hidden_size
    patches = (config.image_size // config.patch_size) ** 2
    layer = 4 * size + 2 * config.intermediate_size + 2 * patches
    return 2 * patches * size * (3 * config.patch_size**2 + config.num_hidden_layers * layer)


def _mean_condition_tokens(arch: Architecture, text_tokens: int) -> float:
    """Return how many tokens a block attends to on average. Every second block sees the pictures."""
    picture_share = arch.rdt.depth // 2 / arch.rdt.depth
    return picture_share * arch.img_cond_len + (1 - picture_share) * text_tokens


def sample_cost(
    arch: Architecture, vision: Any, cameras: int, recorded_pixels: int, dtype: torch.dtype
) -> SampleCost:
    """Estimate one sample's cost, for a robot that fills so many of the model's cameras."""
    token_bytes = arch.rdt.hidden_size * dtype.itemsize
    tokens = LEADING_TOKENS + arch.pred_horizon
    seen = _mean_condition_tokens(arch, TYPICAL_TEXT_TOKENS)
    pictures = cameras * arch.grid.history
    features = arch.img_cond_len * arch.img_token_dim * dtype.itemsize
    # While it is encoded, a picture has three copies in fp32, and one layer's activations.
    in_layer = arch.grid.patches * (4 * vision.hidden_size + 2 * vision.intermediate_size) * dtype.itemsize
    encoding = 3 * 3 * vision.image_size**2 * _FP32_BYTES + in_layer
    return SampleCost(
        flops=training_flops(arch, TYPICAL_TEXT_TOKENS),
        other_flops=pictures * vision_flops(vision),
        loaded=features,
        encoding=pictures * encoding,
        encoded_together=math.ceil(PICTURES_PER_BATCH / max(pictures, 1)),
        # The picture tokens are kept at each layer of their adaptor, and have a gradient.
        outside_blocks=features + 2 * adaptor_depth(arch.img_adaptor) * arch.img_cond_len * token_bytes,
        shared=0,
        # A condition's token leaves its key and value, and the key again after each of the norm's two steps.
        kept=round((23 * tokens + 4 * seen) * token_bytes),
        products=round((11 * tokens + 2 * seen) * token_bytes),
        inputs=tokens * token_bytes,
        # A block that sees the pictures keeps more than the average, and needs as much again for gradients.
        scratch=round((8 * arch.img_cond_len - 4 * seen) * token_bytes),
        recorded_pixels=recorded_pixels,
    )


def workload(
    arch: Architecture, vision: Any, samples: tuple[SampleCost, ...], dtype: torch.dtype
) -> Workload:
    """Return the workload. The text encoder is no part of it, as it is gone before the network is loaded."""
    with torch.device("meta"):
        shapes = UnitShapes.of(Rdt(arch).unit())
        vision_bytes = SiglipVisionModel(vision).num_parameters() * dtype.itemsize
    return Workload(
        trained=shapes,
        frozen=None,
        total_parameters=shapes.whole.count().all,
        samples=samples,
        resident=vision_bytes,
    )
