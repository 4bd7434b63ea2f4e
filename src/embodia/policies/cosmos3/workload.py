"""This module estimates what training Cosmos3 costs, from its sizes alone."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from embodia.datasets import picture_cache
from embodia.datasets.windows import Windows
from embodia.embodiment import Embodiment
from embodia.platform.storage.files import read_json
from embodia.policies import PolicySpec, Robot, Unit
from embodia.policies.base_model import BaseModelRef
from embodia.policies.cosmos3 import cost, tiny
from embodia.policies.cosmos3.config import Cosmos3Config
from embodia.policies.cosmos3.define import check_robots, unnormalised_config
from embodia.policies.cosmos3.model.architecture import CONFIG, PUBLISHED, Architecture
from embodia.policies.cosmos3.model.generator import Generator
from embodia.policies.cosmos3.model.reasoner import Reasoner
from embodia.policies.cosmos3.prompt_reader import bytes_per_token, prompts_to_keep, typical_tokens
from embodia.policies.cosmos3.transforms.canvas import Size
from embodia.policies.cosmos3.transforms.transform import Transform
from embodia.policies.workload import SampleCost, UnitShapes, Workload

# These describe the published VAE's encoder. Its parameters and its FLOPs grow with the square of its width.
_VAE_WIDTH = 160
_VAE_PARAMETERS = 150e6
_VAE_FLOPS_PER_PIXEL = 3.53e6
_VAE_CONFIG = "vae/config.json"

_UNSEEN_PICTURE = (360, 640)  # DROID's
TYPICAL_TASK = "A task of some six words"
_FP32_BYTES = 4
_COLOURS = 3


def estimate(
    settings: Cosmos3Config,
    model: str | PolicySpec,
    data: Sequence[Windows] | Embodiment,
    dtype: torch.dtype,
    compiled: bool,
) -> Workload:
    """Estimate what training costs, as `PolicySettings.workload` describes."""
    arch, vae_width = model_sizes(model)
    picture_sizes: list[Callable[[str], Size]]
    if isinstance(data, Embodiment):
        picture_sizes = [lambda _: _UNSEEN_PICTURE]
        transforms = [transform_without_data(settings, model, data)]
        cached_prompts = []
    else:
        datasets = [windows.dataset for windows in data]
        picture_sizes = [dataset.picture_size for dataset in datasets]
        transforms = [
            _transform(settings, dataset.embodiment, dataset.name, dataset.picture_size)
            for dataset in datasets
        ]
        cached_prompts = prompts_to_keep(settings, arch, dtype, list(zip(transforms, data, strict=True)))
        if isinstance(model, str):
            check_robots(settings, data, None if model in tiny.NAMES else arch)  # a tiny one is made to fit

    with torch.device("meta"):
        generator = Generator(arch, settings.lora_rank)
        reasoner = Reasoner(arch)
    trained = UnitShapes.of(Unit(generator, list(generator.layers), trains=True))
    frozen = UnitShapes.of(Unit(reasoner, list(reasoner.layers), trains=False))
    runs_reasoner = not cached_prompts
    vae_bytes = round(_VAE_PARAMETERS * (vae_width / _VAE_WIDTH) ** 2 * dtype.itemsize)
    prompt_cache_bytes = sum(map(typical_tokens, cached_prompts)) * bytes_per_token(arch, dtype)
    return Workload(
        trained=trained,
        frozen=frozen if runs_reasoner else None,
        total_parameters=trained.whole.count().all + frozen.whole.count().all + arch.unused_parameters,
        samples=tuple(
            _sample_cost(settings, arch, vae_width, transform, dtype, compiled, runs_reasoner, picture_size)
            for transform, picture_size in zip(transforms, picture_sizes, strict=True)
        ),
        resident=vae_bytes + prompt_cache_bytes,
        splits_sequences=True,
        may_keep_frozen_whole=bool(settings.lora_rank),
    )


def model_sizes(model: str | PolicySpec) -> tuple[Architecture, int]:
    """Return the transformer's architecture and the VAE's width. A published model needs no download."""
    name = model if isinstance(model, str) else model.base.location
    if name in tiny.NAMES:
        sizes: dict[str, Any] = {
            key: value for key, value in tiny.TRANSFORMER.items() if hasattr(Architecture, key)
        }
        return Architecture(**sizes, vocab_size=tiny.VOCABULARY), tiny.VAE["base_dim"]
    published = re.fullmatch(r"nvidia/Cosmos3-(Edge|Nano|Super)(-Policy-DROID)?", name)
    if published:
        return PUBLISHED[published[1]], _VAE_WIDTH
    base = BaseModelRef.find(name, (CONFIG, _VAE_CONFIG)) if isinstance(model, str) else model.base
    folder = base.folder()
    return Architecture.read(folder), read_json(folder / _VAE_CONFIG).get("base_dim", _VAE_WIDTH)


def transform_without_data(
    settings: Cosmos3Config, model: str | PolicySpec, embodiment: Embodiment
) -> Transform:
    """Return the starting policy's transform of a robot if the settings keep it, or else a likely one."""
    if isinstance(model, PolicySpec):
        earlier = Cosmos3Config.model_validate(model.settings)
        is_kept = (earlier.robot, earlier.robots) == (settings.robot, settings.robots)
        for robot in model.robots:
            if is_kept and robot.embodiment == embodiment:
                return Transform(robot, settings.chunk)
    return _transform(settings, embodiment, "The card", lambda _: _UNSEEN_PICTURE)


def _transform(
    settings: Cosmos3Config, embodiment: Embodiment, name: str, picture_size: Callable[[str], Size]
) -> Transform:
    """Return a robot's transform without its normalisation, which has no bearing on the cost."""
    config = unnormalised_config(
        settings.robot_called(name, embodiment.robot), embodiment, picture_size, name
    )
    robot = Robot(name=name, embodiment=embodiment, convention=config.model_dump())
    return Transform(robot, settings.chunk)


def _sample_cost(
    settings: Cosmos3Config,
    arch: Architecture,
    vae_width: int,
    transform: Transform,
    dtype: torch.dtype,
    compiled: bool,
    runs_reasoner: bool,
    picture_size: Callable[[str], Size],
) -> SampleCost:
    itemsize = dtype.itemsize
    tokens = cost.video_tokens(arch, transform) + transform.row_count
    prompt_tokens = typical_tokens(transform.prompt(TYPICAL_TASK, 0))
    isolated = 0 if settings.actions_see_future else cost.present_tokens(arch, transform)
    # Isolated tokens attend to a copy of their own keys and of the prompt's.
    other_keys = 2 * prompt_tokens + isolated if isolated else prompt_tokens
    prompt_bytes = prompt_tokens * bytes_per_token(arch, dtype)
    latent_values = arch.latent_channel * math.prod(transform.latent_shape)
    latent_bytes = latent_values * itemsize
    vae_flops = vae_flops_per_pixel(vae_width) * transform.pixels_per_clip
    compiles_vae = compiled and cost.repays_compiling(vae_flops, settings.reuses_latents)
    per_token = block_bytes_per_token(arch, itemsize, compiled)

    view_size = transform.canvas.view_size
    recorded_sizes = [picture_size(camera) for camera in transform.config.cameras]
    cached_views = 0
    if settings.cache_pictures:
        cached_views = sum(1 for size in recorded_sizes if picture_cache.is_worthwhile(size, view_size))

    frozen_flops = cached_flops = 0.0
    cached_bytes = cached_views * _COLOURS * math.prod(view_size)
    if settings.reuses_latents:
        cached_flops = vae_flops
        cached_bytes += latent_bytes
    else:
        frozen_flops = vae_flops
    loaded = latent_bytes
    if runs_reasoner:
        frozen_flops += cost.reasoner_flops(arch, prompt_tokens)
        loaded += prompt_bytes

    return SampleCost(
        flops=cost.generator_flops(arch, tokens, prompt_tokens, bool(settings.lora_rank), isolated),
        other_flops=frozen_flops,
        loaded=loaded,
        encoding=_encoding_bytes(transform, vae_width, itemsize, compiles_vae),
        encoded_together=transform.clips_per_vae_batch,
        # The latents, their noise and the rotary embedding are in fp32.
        outside_blocks=prompt_bytes + _FP32_BYTES * (2 * latent_values + tokens * arch.head_dim),
        shared=2 * arch.key_size * tokens * itemsize,
        kept=per_token.kept * tokens + 2 * arch.key_size * other_keys * itemsize,
        products=per_token.products * tokens,
        inputs=arch.hidden_size * tokens * itemsize,
        scratch=per_token.scratch * tokens,
        recorded_pixels=sum(map(math.prod, recorded_sizes)),
        caches_pictures=0 < cached_views == len(recorded_sizes),
        cached_flops=cached_flops,
        cached_bytes=cached_bytes,
    )


def vae_flops_per_pixel(vae_width: int) -> float:
    """Return what encoding one pixel of one frame costs."""
    return _VAE_FLOPS_PER_PIXEL * (vae_width / _VAE_WIDTH) ** 2


def _encoding_bytes(transform: Transform, vae_width: int, itemsize: int, compiled: bool) -> int:
    """Return one clip's peak memory, either while its canvas is drawn or in the VAE's first stage."""
    pixels = transform.pixels_per_clip
    canvas = transform.canvas
    view_pixels = (transform.chunk + 1) * math.prod(canvas.view_size) * max(canvas.views, 1)
    # Drawing holds the views and three canvases in fp32, but for only one clip of a batch at a time.
    drawing = _COLOURS * _FP32_BYTES * (view_pixels + 3 * pixels) // transform.clips_per_vae_batch

    input_per_pixel = _COLOURS * (1 + _FP32_BYTES)  # the canvas, in uint8 and in fp32
    live_tensors = 5 if compiled else 8  # compiling fuses the norms and the padding
    first_stage_per_pixel = live_tensors * vae_width * itemsize // 4  # it works on a quarter of the pixels
    return max(pixels * (input_per_pixel + first_stage_per_pixel), drawing)


class BlockBytes(NamedTuple):
    """These are one block's bytes for one token. `SampleCost` describes the fields."""

    kept: int
    products: int
    scratch: int


def block_bytes_per_token(arch: Architecture, itemsize: int, compiled: bool) -> BlockBytes:
    hidden = arch.hidden_size
    inner = arch.intermediate_size
    attention = 2 * arch.query_size + 2 * arch.key_size  # queries, keys, values and the output
    norm_inputs = 2 * hidden + arch.query_size + arch.key_size
    up_projections = 2 if arch.gated else 1
    if compiled:  # it keeps each norm's input, and the inputs of the products
        return BlockBytes(
            kept=itemsize * (norm_inputs + 2 * hidden + attention + (up_projections + 1) * inner),
            products=itemsize * (2 * hidden + attention + up_projections * inner),
            scratch=itemsize * inner,
        )
    # An eager block also keeps the steps in between, which in a norm are in fp32.
    in_norms = 2 * _FP32_BYTES * norm_inputs
    return BlockBytes(
        kept=in_norms + itemsize * (2 * hidden + attention + 2 * up_projections * inner),
        products=itemsize * (3 * hidden + attention + up_projections * inner),
        scratch=itemsize * 2 * inner,
    )
