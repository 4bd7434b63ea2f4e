"""This module settles an RDT policy before training, and estimates what that training costs."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import SiglipVisionConfig

from embodia.datasets.windows import Windows
from embodia.embodiment import Embodiment
from embodia.errors import InputError
from embodia.policies import Exported, PolicySpec, Robot
from embodia.policies.base_model import BaseModelRef
from embodia.policies.rdt import cost, folders, robots, text, tiny, vision, weights
from embodia.policies.rdt.architecture import CONFIG, FILES, PUBLISHED, TINY, Architecture
from embodia.policies.rdt.config import RdtConfig
from embodia.policies.rdt.encoders import ENCODERS, TEXT, VISION
from embodia.policies.rdt.robots import Convention
from embodia.policies.toolkit import filling, say, stable_dump
from embodia.policies.workload import Workload

_UNSEEN_PIXELS = 480 * 640  # of a camera, for a plan without data
_PUBLISHED_VISION = {
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
    "image_size": 384,
    "patch_size": 14,
}


class _Mapped(NamedTuple):
    """This is one data set's robot, as RDT sees it."""

    name: str
    embodiment: Embodiment
    convention: Convention


def define(settings: RdtConfig, model: str | PolicySpec, data: Sequence[Windows], run: Path) -> PolicySpec:
    """Fit the settings to a starting model and to the data. The model `tiny` is written into `run`."""
    mapped = _map_robots(settings, data)
    conventions = [robot.convention for robot in mapped]
    if model == TINY:
        with filling(run / "base") as folder:
            arch = tiny.architecture(settings, conventions)
            tiny.write(folder, arch, list(zip(data, conventions, strict=True)))
        model = str(run / "base")
    base = model.base if isinstance(model, PolicySpec) else BaseModelRef.find(model, FILES)
    arch = Architecture.read(base.folder(), base.location)
    _check_fit(settings, arch, mapped, base.location)
    weights.read(base, arch)  # so that bad weights are refused before any rank starts

    settings = _with_inherited_encoders(settings, model, base)
    sources = {encoder: encoder.find(getattr(settings, encoder.key), base) for encoder in ENCODERS}
    text.read_config(sources[TEXT], arch)
    vision.read_config(sources[VISION], arch)
    pinned = {
        encoder.key: source
        for encoder, source in sources.items()
        if getattr(settings, encoder.key) or not encoder.lies_in(base.folder())
    }
    return PolicySpec(
        type=settings.type,
        settings=stable_dump(settings.model_copy(update=pinned)),
        base=base,
        robots=_distinct_robots(mapped, data),
    )


def workload(
    settings: RdtConfig, model: str | PolicySpec, data: Sequence[Windows] | Embodiment, dtype: torch.dtype
) -> Workload:
    """Estimate what training costs, and refuse a robot that does not fit the model."""
    mapped = _map_robots(settings, data)
    arch, vision_config = _sizes(settings, model, mapped)
    _check_fit(settings, arch, mapped, model if isinstance(model, str) else model.base.location)
    samples = []
    for index, robot in enumerate(mapped):
        cameras = [name for name in robot.convention.cameras if name]
        if isinstance(data, Embodiment):
            pixels = len(cameras) * _UNSEEN_PIXELS
        else:
            pixels = sum(math.prod(data[index].dataset.picture_size(name)) for name in cameras)
        samples.append(cost.sample_cost(arch, vision_config, len(cameras), pixels, dtype))
    return cost.workload(arch, vision_config, tuple(samples), dtype)


def _sizes(
    settings: RdtConfig, model: str | PolicySpec, mapped: Sequence[_Mapped]
) -> tuple[Architecture, Any]:
    """Return the architecture and the vision encoder's configuration. Published ones need no download."""
    if model == TINY:
        return tiny.architecture(settings, [robot.convention for robot in mapped]), tiny.vision_config()
    base = None
    if isinstance(model, str) and model in PUBLISHED:
        arch = PUBLISHED[model]
    else:
        configs = (CONFIG, f"{VISION.key}/{CONFIG}", Exported.FILE)
        base = model.base if isinstance(model, PolicySpec) else BaseModelRef.find(model, configs)
        arch = Architecture.read(base.folder(), base.location)
        settings = _with_inherited_encoders(settings, model, base)
    name = VISION.name(settings.vision_encoder, base)
    if name == VISION.published:
        return arch, SiglipVisionConfig(**_PUBLISHED_VISION, vision_use_head=False)
    return arch, vision.read_config(BaseModelRef.find(name, (CONFIG,)), arch)


def _map_robots(settings: RdtConfig, data: Sequence[Windows] | Embodiment) -> list[_Mapped]:
    if isinstance(data, Embodiment):
        named = [("the card", data)]
    else:
        named = [(windows.dataset.name, windows.dataset.embodiment) for windows in data]
    robots.refuse_unknown_parts(settings, [embodiment for _, embodiment in named])
    return [_Mapped(name, one, robots.convention_of(settings, one, name)) for name, one in named]


def _check_fit(settings: RdtConfig, arch: Architecture, mapped: Sequence[_Mapped], model: str) -> None:
    for key, fixed in (("chunk", arch.pred_horizon), ("history", arch.grid.history)):
        if getattr(settings, key) != fixed:
            shorter = " To carry out fewer actions, set policy.execute." if key == "chunk" else ""
            raise InputError(
                f"policy.{key} is {getattr(settings, key)}, and {model} was built for {fixed}. "
                f"Set policy.{key}={fixed}.{shorter}"
            )
    for robot in mapped:
        robots.check_cameras(robot.convention, arch, robot.name, model)


def _with_inherited_encoders(settings: RdtConfig, model: str | PolicySpec, base: BaseModelRef) -> RdtConfig:
    """Take each encoder that the recipe does not name from the policy that training starts from."""
    if isinstance(model, PolicySpec):
        earlier = RdtConfig.model_validate(model.settings)
    else:
        earlier = folders.exported_settings(base.folder()) or settings
    keys = [encoder.key for encoder in ENCODERS if getattr(settings, encoder.key) is None]
    return settings.model_copy(update={key: getattr(earlier, key) for key in keys})


def _distinct_robots(mapped: Sequence[_Mapped], data: Sequence[Windows]) -> tuple[Robot, ...]:
    """Return a robot for each embodiment, which has the name of its first data set."""
    distinct: dict[Embodiment, Robot] = {}
    for name, embodiment, convention in mapped:
        if embodiment in distinct:
            continue
        datasets = [windows.dataset for windows in data if windows.dataset.embodiment == embodiment]
        stored = stable_dump(robots.with_statistics(convention, datasets))
        distinct[embodiment] = Robot(name=name, embodiment=embodiment, convention=stored)
        unused = [camera.name for camera in embodiment.cameras if camera.name not in convention.cameras]
        if unused:
            say(f"RDT does not see {' or '.join(unused)} of {name}. The key policy.cameras chooses.")
    return tuple(distinct.values())
