"""This module opens a diffusers folder as a policy: our export, or one with NVIDIA's DROID conventions."""

import re
from pathlib import Path
from typing import Any

from embodia.datasets.card import load_card
from embodia.embodiment import Embodiment
from embodia.errors import InputError
from embodia.platform.storage.files import read_stored
from embodia.policies import Exported, PolicySpec, Precision, Robot
from embodia.policies.base_model import BaseModelRef
from embodia.policies.cosmos3.config import MODEL_FILES, Cosmos3Config, RobotSettings
from embodia.policies.cosmos3.define import DROID_DOMAIN, check_model, unnormalised_config
from embodia.policies.cosmos3.model.architecture import Architecture
from embodia.policies.cosmos3.model.weights import Weights
from embodia.schema import stable_dump

_DROID_VIEWS = ["wrist", "exterior", "exterior"]
_DROID_PICTURE = (360, 640)
_EDGE_GUIDES_ABOVE = 960  # a timestep, which leaves only the first sampling step guided
_NVIDIAS_DROID_POLICY = r"-Policy-DROID(/snapshots/\w+)?$"  # as a folder of its own, or in the hub's cache


def describe(location: Path, embodiment: Embodiment | None) -> PolicySpec:
    """Return the spec of a diffusers folder. One that we did not export is taken for a DROID policy."""
    base = BaseModelRef.find(str(location), MODEL_FILES)
    folder = base.folder()
    arch = check_model(folder)
    if (folder / Exported.FILE).exists():
        exported = read_stored(folder / Exported.FILE, Exported)
        settings = exported.settings
        robots = exported.robots
    else:
        settings = _droid_settings(arch)
        robots = (_droid_robot(str(location), embodiment, arch),)
    return PolicySpec(type=settings["type"], settings=settings, base=base, robots=robots)


def precision(folder: Path) -> Precision:
    """Return the precision in which the folder's weights are stored."""
    return "float32" if Weights(folder).read("proj_in.bias").dtype.itemsize >= 4 else "bfloat16"


def _is_edge(arch: Architecture) -> bool:
    return arch.use_und_k_norm_for_gen


def _droid_settings(arch: Architecture) -> dict[str, Any]:
    """Return the settings with which NVIDIA serves its DROID policies."""
    guide_above = _EDGE_GUIDES_ABOVE if _is_edge(arch) else 0
    return stable_dump(Cosmos3Config(chunk=32, sampling_steps=4, guidance=3, guide_above=guide_above))


def _droid_robot(model: str, embodiment: Embodiment | None, arch: Architecture) -> Robot:
    """Return the robot as NVIDIA's DROID server sees it. Refuse an `embodiment` that is unlike DROID."""
    droid = load_card("droid").embodiment
    if embodiment is None and not re.search(_NVIDIAS_DROID_POLICY, model):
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
    as_served = RobotSettings(domain=DROID_DOMAIN, prompt="json" if _is_edge(arch) else "plain")
    config = unnormalised_config(as_served, embodiment, lambda _: _DROID_PICTURE, model)
    return Robot(name="droid", embodiment=embodiment, convention=stable_dump(config) | {"counts_idle": False})
