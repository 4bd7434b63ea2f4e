"""A LeRobot folder as a policy: one of our exports, or one that was trained elsewhere."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from embodia.datasets.episode import ACTION, IMAGES, STATE
from embodia.embodiment import Embodiment, width
from embodia.errors import InputError
from embodia.platform.storage.files import read_stored
from embodia.policies import Exported, PolicySpec, Robot
from embodia.policies.base_model import BaseModelRef
from embodia.policies.lerobot import folders, library
from embodia.policies.lerobot.config import LeRobotConfig
from embodia.policies.lerobot.transform import TransformConfig, View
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
        embodiment = robots[0].embodiment if len(robots) == 1 else embodiment
    if embodiment is None:
        raise InputError(
            f"{model} does not say which robot it drives. Add --card with the robot's card, or with the "
            "data set that `embodia ingest` made of its recordings."
        )
    processors = library.load_processors(config, folder, torch.device("cpu"))
    keys = {IMAGES + camera.name: camera.name for camera in embodiment.cameras} | dict(sources)
    views, misfits = _views(config, processors.before.steps, keys)
    if misfits := misfits + _misfit_numbers(config, processors.statistics, embodiment):
        raise InputError(f"The card does not fit {model}: {'; '.join(misfits)}. Give its own robot's card.")
    used = {view.camera for view in views.values()}
    seen = embodiment.model_copy(update={"cameras": tuple(c for c in embodiment.cameras if c.name in used)})
    robot = Robot(name=seen.robot, embodiment=seen, convention=stable_dump(TransformConfig(views=views)))
    settings = stable_dump(LeRobotConfig(name=name, config=library.values_of(config)))
    return PolicySpec(type=settings["type"], settings=settings, base=base, robots=(robot,))


def check_acting(config: Any, origin: str) -> None:
    if getattr(config, "temporal_ensemble_coeff", None) is not None:
        raise InputError(
            f"{origin} asks for temporal ensembling, and here a policy remembers no earlier chunk. "
            "Set temporal_ensemble_coeff to null."
        )


def _views(config: Any, steps: list[Any], cameras: Mapping[str, str]) -> tuple[dict[str, View], list[str]]:
    """A policy that renames its cameras keeps the features of its base, and may have seen only some."""
    renamed = {new: old for step in steps for old, new in getattr(step, "rename_map", {}).items()}
    renames_cameras = not renamed.keys().isdisjoint(config.image_features)
    views, misfits = {}, []
    for key, feature in config.image_features.items():
        if (source := renamed.get(key, key)) in cameras:
            views[source] = View(camera=cameras[source], size=feature.shape[1:])
        elif key in renamed or not (renames_cameras or "empty_camera" in key):
            misfits.append(f"it takes {source}, which is no camera's name or source")
    return views, misfits


def _misfit_numbers(config: Any, statistics: Mapping[str, Any], embodiment: Embodiment) -> list[str]:
    """Its statistics are those of its data, where its features may still be those of its base."""
    misfits = []
    features = config.input_features | config.output_features
    for key in features.keys() - config.image_features.keys():
        parts = {STATE: embodiment.state, ACTION: embodiment.action}.get(key, ())
        size = len(statistics.get(key, {}).get("mean", ())) or features[key].shape[0]
        if width(parts) not in (size, features[key].shape[0]):
            misfits.append(f"its {key} has {size} values, and the card's {width(parts)}")
    return sorted(misfits)
