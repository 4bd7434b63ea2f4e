"""A diffusers folder as a policy: one of our exports, or one with NVIDIA's DROID conventions."""

from pathlib import Path
from typing import Any

import torch

from embodia.datasets.card import load_card
from embodia.embodiment import Embodiment
from embodia.errors import InputError
from embodia.platform.storage.files import read_stored
from embodia.policies import Exported, PolicySpec, Robot
from embodia.policies.base_model import BaseModelRef
from embodia.policies.cosmos3.define import MODEL_FILES, check_model, unscaled_convention
from embodia.policies.cosmos3.model.architecture import Architecture
from embodia.policies.cosmos3.model.weights import Weights
from embodia.policies.cosmos3.settings import Cosmos3Settings, RobotSettings

_DROID_VIEWS = ["wrist", "exterior", "exterior"]
_DROID_PICTURE = (360, 640)


def adopt(model: str, embodiment: Embodiment | None) -> tuple[PolicySpec, int | None, torch.dtype]:
    """Its spec, its step if that is known, and the precision of its weights."""
    base = BaseModelRef.find(model, MODEL_FILES)
    folder = base.folder()
    arch = check_model(folder)
    if (folder / Exported.FILE).exists():
        exported = read_stored(folder / Exported.FILE, Exported)
        step, settings, robots = exported.step, exported.settings, exported.robots
    else:
        step, settings, robots = None, _droid_settings(arch), (_droid(model, embodiment, arch),)
    spec = PolicySpec(type=settings["type"], settings=settings, base=base, robots=robots)
    return spec, step, Weights(folder).read("proj_in.bias").dtype


def _is_edge(arch: Architecture) -> bool:
    return arch.use_und_k_norm_for_gen


def _droid_settings(arch: Architecture) -> dict[str, Any]:
    settings = Cosmos3Settings(chunk=32, sampling_steps=4, guidance=3, guide_above=960 * _is_edge(arch))
    return settings.for_spec()


def _droid(model: str, embodiment: Embodiment | None, arch: Architecture) -> Robot:
    droid = load_card("droid").embodiment
    if embodiment is None and not Path(model).name.endswith("-Policy-DROID"):
        raise InputError(
            f"{model} does not say which robot it drives. If it is a DROID policy, add --card droid."
        )
    embodiment = embodiment or droid
    cameras = sorted(embodiment.cameras, key=lambda camera: camera.view != "wrist")
    misfits = droid.model_copy(update={"cameras": ()}).misfits(embodiment)
    if [camera.view for camera in cameras] != _DROID_VIEWS:
        misfits.append("it takes one wrist camera and two exterior ones")
    if any(part.unit == "m" for part in (*embodiment.state, *embodiment.action)):
        misfits.append("it takes a gripper as a fraction, not in metres")
    if misfits:
        raise InputError(
            f"{model} has no {Exported.FILE}, so it is taken for a DROID policy, and the card does not fit: "
            f"{'; '.join(misfits)}. For another robot, fine-tune it, or evaluate it behind its own server."
        )
    as_served = RobotSettings(domain=8, prompt="json" if _is_edge(arch) else "plain")  # by NVIDIA
    convention = unscaled_convention(as_served, embodiment, lambda _: _DROID_PICTURE, model)
    return Robot(
        name="droid",
        embodiment=embodiment,
        convention=convention.model_dump(mode="json") | {"counts_idle": False},
    )
