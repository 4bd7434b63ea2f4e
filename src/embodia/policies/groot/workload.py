"""This module estimates what training GR00T N1.5 costs, from its sizes."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import torch
from torch import nn

from embodia.datasets.windows import Windows
from embodia.embodiment import Embodiment
from embodia.policies import PolicySpec
from embodia.policies.groot import sharding
from embodia.policies.groot.architecture import Architecture
from embodia.policies.groot.config import GrootConfig
from embodia.policies.groot.convention import Convention
from embodia.policies.groot.data_configs import DATA_CONFIGS
from embodia.policies.groot.define import sizes_of
from embodia.policies.groot.model import Network
from embodia.policies.workload import SampleCost, UnitShapes, Workload

_TOKENS_OF_CHAT_AND_TASK = 36
_TOKENS_AROUND_A_PICTURE = 7
_UNSEEN_PICTURE = (480, 640)
_ALL_AT_ONCE = 2**31  # the backbone takes a whole load in one call
_KEPT_PER_PRODUCT = 2  # norms, activations and dropout keep about as much again as the products do


class _Block(NamedTuple):
    """These are the costs of one transformer block for one sample."""

    flops: float  # forward, and backward where that reaches it
    products: int  # the values that its linear layers and its attention give
    inputs: int  # the values that it is given


def estimate(
    settings: GrootConfig, model: str | PolicySpec, data: Sequence[Windows] | Embodiment, dtype: torch.dtype
) -> Workload:
    """Estimate what training costs. The data sets differ only in the pixels that must be decoded."""
    sizes = sizes_of(settings, model)
    network = Network(sizes)
    sharding.freeze(network, settings)
    trained, *frozen = map(UnitShapes.of, sharding.units_of(network, settings))
    views = _count_views(
        settings, model, data if isinstance(data, Embodiment) else data[0].dataset.embodiment
    )
    tokens = views * (sizes.eagle.tokens_per_picture + _TOKENS_AROUND_A_PICTURE) + _TOKENS_OF_CHAT_AND_TASK
    backbone, head = _blocks(network, sizes, settings, views, tokens)
    blocks = backbone + head if settings.tunes_backbone else head
    pictures = views * 3 * sizes.eagle.vision_config.image_size**2
    features = tokens * sizes.head.backbone_embedding_dim * dtype.itemsize
    products = fmean(block.products for block in blocks) * dtype.itemsize

    def cost(recorded_pixels: float) -> SampleCost:
        return SampleCost(
            flops=sum(block.flops for block in blocks),
            other_flops=sum(block.flops for block in backbone) if frozen else 0,
            loaded=pictures + (features if frozen else 0),
            encoding=max(block.products for block in backbone) * dtype.itemsize if frozen else 0,
            encoded_together=_ALL_AT_ONCE,
            outside_blocks=4 * features,  # stacked, normalised, refined, and the gradient of that
            shared=0,
            kept=round(_KEPT_PER_PRODUCT * products),
            products=round(products),
            inputs=round(fmean(block.inputs for block in blocks) * dtype.itemsize),
            scratch=_KEPT_PER_PRODUCT * max(block.products for block in blocks) * dtype.itemsize,
            recorded_pixels=round(views * recorded_pixels),
        )

    pixels = [math.prod(_UNSEEN_PICTURE)] if isinstance(data, Embodiment) else list(map(_mean_pixels, data))
    return Workload(
        trained=trained,
        frozen=frozen[0] if frozen else None,
        total_parameters=count_parameters(network, sizes),
        samples=tuple(map(cost, pixels)),
    )


def count_parameters(network: Network, sizes: Architecture) -> int:
    """Count the parameters as the original has them, with the other embodiments' projectors."""
    projectors = nn.ModuleList(network.action_head.projectors)
    return _count(network) + (sizes.head.max_num_embodiments - 1) * _count(projectors)


def count_flops(
    network: Network, sizes: Architecture, settings: GrootConfig, views: int, tokens: int
) -> float:
    """Count the operations in the blocks, for one sample with a prompt of so many `tokens`."""
    return sum(block.flops for half in _blocks(network, sizes, settings, views, tokens) for block in half)


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _count_views(settings: GrootConfig, model: str | PolicySpec, robot: Embodiment) -> int:
    if isinstance(model, PolicySpec) and not settings.new_robot:
        return len(Convention.of(model).inputs.views)
    of_config = DATA_CONFIGS[settings.data_config].video if settings.data_config else None
    return len(settings.cameras or of_config or robot.cameras)


def _mean_pixels(windows: Windows) -> float:
    dataset = windows.dataset
    return fmean([math.prod(dataset.picture_size(one.name)) for one in dataset.embodiment.cameras] or [0])


def _blocks(
    network: Network, sizes: Architecture, settings: GrootConfig, views: int, tokens: int
) -> tuple[list[_Block], list[_Block]]:
    """Return the costs of the backbone's blocks, and those of the action head's."""
    backbone = network.backbone
    head = network.action_head
    patches = sizes.eagle.tokens_per_picture
    # Backward costs one more pass to reach a block's inputs, and another for its weights.
    vision_passes = 3 if settings.tune_visual else 1
    language_passes = 1 + settings.tunes_backbone + settings.tune_llm
    of_backbone = [
        _block(one, views * patches, patches, vision_passes) for one in backbone.vision.encoder.layers
    ]
    of_backbone += [_block(one, tokens, tokens, language_passes) for one in backbone.language.layers]
    of_head = [_block(one, tokens, tokens, 3) for one in head.vl_self_attention.transformer_blocks]
    queries = 1 + sizes.head.num_target_vision_tokens + settings.chunk
    for number, block in enumerate(head.model.transformer_blocks):
        keys = queries if number % 2 else tokens
        of_head.append(_block(block, queries, keys, 2 + settings.tune_diffusion_model))
    return of_backbone, of_head


def _block(block: nn.Module, queries: int, keys: int, passes: int) -> _Block:
    """Return the cost of a block whose `queries` each attend to so many `keys`."""
    flops = products = inputs = 0
    for name, layer in block.named_modules():
        if not isinstance(layer, nn.Linear):
            continue
        rows = {"attn1.to_k": keys, "attn1.to_v": keys, "norm1.linear": 1}.get(name, queries)
        flops += 2 * rows * layer.in_features * layer.out_features
        products += rows * layer.out_features
        if name.endswith(("q_proj", "to_q")):
            flops += 4 * queries * keys * layer.out_features
            products += queries * layer.out_features
            inputs = queries * layer.in_features
    return _Block(passes * flops, products, inputs)
