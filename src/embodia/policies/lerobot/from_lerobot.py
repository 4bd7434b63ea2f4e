"""This module opens a LeRobot folder as a policy: one of our exports, or one that was trained elsewhere."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from embodia.datasets.episode import ACTION, IMAGES, STATE
from embodia.embodiment import Embodiment, Parts, width
from embodia.errors import InputError
from embodia.platform.storage.files import read_stored
from embodia.policies import Exported, PolicySpec, Robot
from embodia.policies.base_model import BaseModelRef
from embodia.policies.lerobot import folders, library
from embodia.policies.lerobot.config import LeRobotConfig
from embodia.policies.lerobot.transform import TransformConfig, View
from embodia.policies.profile import Columns, Profile
from embodia.schema import stable_dump


def describe(location: Path, embodiment: Embodiment | None, sources: Mapping[str, str]) -> PolicySpec:
    """Return the spec of a LeRobot folder. `sources` has the cameras' names by their keys in a data set."""
    model = str(location)
    base = BaseModelRef.find(model, folders.FILES)
    folder = base.folder()
    name, values = folders.read_config(folder, model)
    folders.check_weights(folder, model)
    origin = f"{model}/{folders.CONFIG}"
    config = library.configure(name, values, origin)
    check_acting(config, origin)
    if (folder / Exported.FILE).exists():
        robots = read_stored(folder / Exported.FILE, Exported).robots
        if len(robots) == 1:
            embodiment = robots[0].embodiment
    if embodiment is None:
        raise InputError(
            f"{model} does not say which robot it drives. Add --card with the robot's card, or with the "
            "data set that `embodia ingest` made of its recordings."
        )
    processors = library.load_processors(config, folder, torch.device("cpu"))
    cameras_by_key = {IMAGES + camera.name: camera.name for camera in embodiment.cameras} | dict(sources)
    views, misfits = _views(config, processors.before.steps, cameras_by_key)
    misfits += _misfit_numbers(config, processors.statistics, embodiment)
    if misfits:
        raise InputError(f"The card does not fit {model}: {'; '.join(misfits)}. Give its own robot's card.")
    used = {view.camera for view in views.values()}
    used_cameras = tuple(camera for camera in embodiment.cameras if camera.name in used)
    robot = Robot(
        name=embodiment.robot,
        embodiment=embodiment.model_copy(update={"cameras": used_cameras}),
        convention=stable_dump(TransformConfig(views=views)),
    )
    settings = stable_dump(LeRobotConfig(name=name, config=library.values_of(config)))
    return PolicySpec(type=settings["type"], settings=settings, base=base, robots=(robot,))


def profile(config: Any, spec: PolicySpec) -> Profile:
    """Return the names and the ranges that a LeRobot folder keeps of its training data. It keeps no steps."""
    embodiment = spec.robots[0].embodiment
    statistics = library.load_processors(config, spec.base.folder(), torch.device("cpu")).statistics
    is_relative = getattr(config, "use_relative_actions", False)  # its statistics are then those of offsets
    action = _columns(embodiment.action, {} if is_relative else statistics.get(ACTION, {}))
    names = tuple(getattr(config, "action_feature_names", None) or ())
    if len(names) == len(action.names):
        action = action.model_copy(update={"names": names})
    return Profile(state=_columns(embodiment.state, statistics.get(STATE, {})), action=action)


def _columns(parts: Parts, statistics: Mapping[str, Any]) -> Columns:
    numbered = Columns.numbered(parts)
    if any(len(statistics.get(key, ())) != width(parts) for key in ("min", "max")) or not parts:
        return numbered
    return Columns(
        names=numbered.names,
        low=list(map(float, statistics["min"])),
        high=list(map(float, statistics["max"])),
    )


def check_acting(config: Any, origin: str) -> None:
    """Refuse a configuration that cannot act here. `origin` names it in the message."""
    if getattr(config, "temporal_ensemble_coeff", None) is not None:
        raise InputError(
            f"{origin} asks for temporal ensembling, and here a policy remembers no earlier chunk. "
            "Set temporal_ensemble_coeff to null."
        )


def _views(config: Any, steps: list[Any], cameras: Mapping[str, str]) -> tuple[dict[str, View], list[str]]:
    """Match the policy's pictures to `cameras`. Return the views, and a complaint for each missing camera.

    A policy that renames its cameras keeps the features of its base, and may have seen only some of them.
    """
    renamed = {new: old for step in steps for old, new in getattr(step, "rename_map", {}).items()}
    renames_cameras = not renamed.keys().isdisjoint(config.image_features)
    views = {}
    misfits = []
    for key, feature in config.image_features.items():
        source = renamed.get(key, key)
        may_be_unused = key not in renamed and (renames_cameras or "empty_camera" in key)
        if source in cameras:
            views[source] = View(camera=cameras[source], size=feature.shape[1:])
        elif not may_be_unused:
            misfits.append(f"it takes {source}, which is no camera's name or source")
    return views, misfits


def _misfit_numbers(config: Any, statistics: Mapping[str, Any], embodiment: Embodiment) -> list[str]:
    """Return a complaint for each state or action whose width is not the embodiment's.

    Either width will do: a policy's statistics are its data's, but its features may still be its base's.
    """
    misfits = []
    features = config.input_features | config.output_features
    for key in features.keys() - config.image_features.keys():
        parts = {STATE: embodiment.state, ACTION: embodiment.action}.get(key, ())
        declared_size = features[key].shape[0]
        size = len(statistics.get(key, {}).get("mean", ())) or declared_size
        if width(parts) not in (size, declared_size):
            misfits.append(f"its {key} has {size} values, and the card's {width(parts)}")
    return sorted(misfits)
