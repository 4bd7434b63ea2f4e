"""Estimates what training Cosmos3 costs, from its sizes alone."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from embodia.datasets import picture_cache
from embodia.datasets.windows import Windows
from embodia.embodiment import Embodiment
from embodia.platform.storage.files import read_json
from embodia.policies import PolicySpec, Robot, Unit
from embodia.policies.base_model import BaseModelRef
from embodia.policies.cosmos3 import cost, tiny
from embodia.policies.cosmos3.config import Cosmos3Config
from embodia.policies.cosmos3.define import check_robots, unscaled_convention
from embodia.policies.cosmos3.model.architecture import CONFIG, PUBLISHED, Architecture
from embodia.policies.cosmos3.model.generator import Generator
from embodia.policies.cosmos3.model.reasoner import Reasoner
from embodia.policies.cosmos3.prompt_reader import bytes_per_token, prompts_to_keep, typical_tokens
from embodia.policies.cosmos3.transforms.canvas import Size
from embodia.policies.cosmos3.transforms.transform import Transform
from embodia.policies.workload import SampleCost, UnitShapes, Workload

# The published VAE's encoder. Both figures go with the square of its width.
_VAE_WIDTH, _VAE_PARAMETERS, _VAE_FLOPS_PER_PIXEL = 160, 150e6, 3.53e6
_VAE_CONFIG = "vae/config.json"
_UNSEEN_PICTURE = (360, 640)  # DROID's


def estimate(
    settings: Cosmos3Config,
    model: str | PolicySpec,
    data: Sequence[Windows] | Embodiment,
    dtype: torch.dtype,
    compiled: bool,
) -> Workload:
    arch, vae_width = _sizes(model)
    if isinstance(data, Embodiment):
        sizes: list[Callable[[str], Size]] = [lambda _: _UNSEEN_PICTURE]
        transforms, kept = [_transform(settings, data, "The card", sizes[0])], []
    else:
        sets = [windows.dataset for windows in data]
        sizes = [one.picture_size for one in sets]
        transforms = [_transform(settings, one.embodiment, one.name, one.picture_size) for one in sets]
        kept = prompts_to_keep(settings, arch, dtype, list(zip(transforms, data, strict=True)))
        if isinstance(model, str):
            check_robots(settings, data, None if model == tiny.NAME else arch)  # a tiny one is made to fit
    with torch.device("meta"):
        generator, reasoner = Generator(arch, settings.lora_rank), Reasoner(arch)
    trained = UnitShapes.of(Unit(generator, list(generator.layers), trains=True))
    frozen = UnitShapes.of(Unit(reasoner, list(reasoner.layers), trains=False))
    return Workload(
        trained=trained,
        frozen=None if kept else frozen,
        total_parameters=trained.whole.count().all + frozen.whole.count().all + arch.unused_parameters,
        samples=tuple(
            _sample(settings, arch, vae_width, transform, dtype, compiled, not kept, size)
            for transform, size in zip(transforms, sizes, strict=True)
        ),
        resident=round(_VAE_PARAMETERS * (vae_width / _VAE_WIDTH) ** 2 * dtype.itemsize)
        + sum(map(typical_tokens, kept)) * bytes_per_token(arch, dtype),
        splits_sequences=True,
        may_keep_frozen_whole=bool(settings.lora_rank),
    )


def _sizes(model: str | PolicySpec) -> tuple[Architecture, int]:
    """The transformer's, and the VAE's width."""
    name = model if isinstance(model, str) else model.base.location
    if name == tiny.NAME:
        sizes: dict[str, Any] = {k: v for k, v in tiny.TRANSFORMER.items() if hasattr(Architecture, k)}
        return Architecture(**sizes, vocab_size=tiny.VOCABULARY), tiny.VAE["base_dim"]
    if published := re.fullmatch(r"nvidia/Cosmos3-(Edge|Nano|Super)(-Policy-DROID)?", name):
        return PUBLISHED[published[1]], _VAE_WIDTH
    folder = (
        BaseModelRef.find(name, (CONFIG, _VAE_CONFIG)) if isinstance(model, str) else model.base
    ).folder()
    return Architecture.read(folder), read_json(folder / _VAE_CONFIG).get("base_dim", _VAE_WIDTH)


def _transform(
    settings: Cosmos3Config, embodiment: Embodiment, name: str, picture_size: Callable[[str], Size]
) -> Transform:
    convention = unscaled_convention(
        settings.robot_called(name, embodiment.robot), embodiment, picture_size, name
    )
    return Transform(
        Robot(name=name, embodiment=embodiment, convention=convention.model_dump()), settings.chunk
    )


def _pixels(transform: Transform) -> int:
    return (transform.chunk + 1) * math.prod(transform.canvas.size)


def _encoding_bytes(transform: Transform, vae_width: int, size: int, compiled: bool) -> int:
    """The VAE's first stage holds tensors of a quarter of the pixels. Before it, views are in fp32."""
    tensors = 5 if compiled else 8  # compiling fuses the norms and the padding
    views = (transform.chunk + 1) * math.prod(transform.canvas.view_size) * max(transform.canvas.views, 1)
    drawing = 3 * 4 * (views + 3 * _pixels(transform)) // transform.clips_per_pass  # one clip at a time
    return max(_pixels(transform) * (3 * (1 + 4) + tensors * vae_width * size // 4), drawing)


def _sample(
    settings: Cosmos3Config,
    arch: Architecture,
    vae_width: int,
    transform: Transform,
    dtype: torch.dtype,
    compiled: bool,
    reads_prompts: bool,
    picture_size: Callable[[str], Size],
) -> SampleCost:
    encodes, view = not settings.reuses_latents, transform.canvas.view_size
    recorded = [picture_size(camera) for camera in transform.convention.cameras]
    cached_views = settings.cache_pictures * sum(picture_cache.is_worthwhile(size, view) for size in recorded)
    vae_flops = _VAE_FLOPS_PER_PIXEL * (vae_width / _VAE_WIDTH) ** 2 * _pixels(transform)
    tokens, size = cost.tokens(arch, transform), dtype.itemsize
    prompt = typical_tokens(transform.prompt("A task of some six words", 0))
    text, latents = (
        prompt * bytes_per_token(arch, dtype),
        arch.latent_channel * math.prod(transform.latent_shape),
    )
    kept, products, scratch = _bytes_per_token(arch, size, compiled)
    return SampleCost(
        flops=cost.generator_flops(arch, tokens, prompt, bool(settings.lora_rank)),
        other_flops=encodes * vae_flops + reads_prompts * cost.reasoner_flops(arch, prompt),
        loaded=latents * size + reads_prompts * text,
        encoding=_encoding_bytes(
            transform, vae_width, size, compiled and cost.repays_compiling(vae_flops, not encodes)
        ),
        encoded_together=transform.clips_per_pass,
        outside_blocks=text + 4 * (2 * latents + tokens * arch.head_dim),
        shared=2 * arch.key_size * tokens * size,
        kept=kept * tokens + 2 * arch.key_size * prompt * size,
        products=products * tokens,
        inputs=arch.hidden_size * tokens * size,
        scratch=scratch * tokens,
        recorded_pixels=sum(map(math.prod, recorded)),
        caches_pictures=0 < cached_views == len(recorded),
        cached_flops=(not encodes) * vae_flops,
        cached_bytes=cached_views * 3 * math.prod(view) + (not encodes) * latents * size,
    )


def _bytes_per_token(arch: Architecture, size: int, compiled: bool) -> tuple[int, int, int]:
    """What a block keeps for backward: all of it, and the products only. Then what backward adds."""
    hidden, inner = arch.hidden_size, arch.intermediate_size
    attention = 2 * arch.query_size + 2 * arch.key_size
    products = (2 + (not compiled)) * hidden + attention + (1 + arch.gated) * inner
    normed = 2 * hidden + arch.query_size + arch.key_size
    if compiled:  # each norm's input, and the inputs of the products
        kept = size * (normed + 2 * hidden + attention + (2 + arch.gated) * inner)
    else:  # also the steps between, which in a norm are in fp32
        kept = 8 * normed + size * (2 * hidden + attention + 2 * (1 + arch.gated) * inner)
    return kept, size * products, size * (2 - compiled) * inner
