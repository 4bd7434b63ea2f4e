"""Settles a LeRobot policy before training. Its base is a whole LeRobot folder, made inside the run."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from embodia.datasets.episode import ACTION, IMAGES, STATE
from embodia.datasets.windows import Windows
from embodia.embodiment import Embodiment, width
from embodia.errors import InputError
from embodia.platform.storage.files import read_stored
from embodia.platform.storage.folders import filling
from embodia.policies import Exported, PolicySpec, Robot
from embodia.policies.base_model import BaseModelRef
from embodia.policies.lerobot import cost, folders, library, statistics
from embodia.policies.lerobot.config import LeRobotConfig
from embodia.policies.lerobot.from_lerobot import check_acting
from embodia.policies.lerobot.transform import Transform, TransformConfig, View
from embodia.policies.workload import Workload
from embodia.schema import stable_dump

NEW = "new"  # as a recipe's model: what LeRobot builds from the configuration

_UNSEEN_VIEW = (256, 256)


@dataclass(frozen=True)
class _Fitted:
    """The settings, completed from the starting model and the data."""

    settings: LeRobotConfig
    embodiment: Embodiment
    views: dict[str, View]
    known: bool  # whether we trained the starting model, on this robot and these views

    def config(self) -> Any:
        return library.configure(self.settings.name, self.settings.config)

    def processors(self, found: statistics.Statistics) -> library.Processors:
        return library.create_processors(self.config(), found, self.settings.view_size)

    def workload(self, dtype: torch.dtype, sources: int) -> Workload:
        config = self.config()
        transform = Transform(config, self.embodiment, self.views)
        processors = self.processors(statistics.usual((), self.embodiment, self.views))
        return cost.estimate(config, transform, processors.before, dtype, sources)


def define(
    settings: LeRobotConfig, model: str | PolicySpec, data: Sequence[Windows], run: Path
) -> PolicySpec:
    fitted, asked = _fit(settings, model, data)
    flops = fitted.workload(torch.float32, 1).samples[0].flops
    found = statistics.usual(data, fitted.embodiment, fitted.views)
    torch.manual_seed(0)
    if model == NEW:
        policy = library.create(asked)
        policy.config = fitted.config()
        if getattr(asked, "pretrained_backbone_weights", "") is None:
            found |= statistics.mean_pictures(data, fitted.views)
    else:
        start = model.base if isinstance(model, PolicySpec) else BaseModelRef.find(model, folders.FILES)
        policy = library.load(fitted.config(), start)
        policy.config.pretrained_path = None
        if fitted.known:  # its weights learnt these
            found |= library.load_processors(policy.config, start.folder(), torch.device("cpu")).statistics
    with filling(run / "base") as folder:
        library.save(policy, fitted.processors(found), folder)
    convention = TransformConfig(views=fitted.views, flops=flops)
    robot = Robot(name=data[0].dataset.name, embodiment=fitted.embodiment, convention=stable_dump(convention))
    return PolicySpec(
        type=settings.type,
        settings=stable_dump(fitted.settings),
        base=BaseModelRef.find(str(run / "base"), folders.FILES),
        robots=(robot,),
    )


def workload(
    settings: LeRobotConfig,
    model: str | PolicySpec,
    data: Sequence[Windows] | Embodiment,
    dtype: torch.dtype,
) -> Workload:
    fitted = _fit(settings, model, data)[0]
    cameras = [view.camera for view in fitted.views.values()]
    if isinstance(data, Embodiment):
        pixels = [len(cameras) * math.prod(_UNSEEN_VIEW)]
    else:
        pixels = [sum(math.prod(windows.dataset.picture_size(name)) for name in cameras) for windows in data]
    work = fitted.workload(dtype, 1)
    return replace(work, samples=tuple(replace(work.samples[0], recorded_pixels=count) for count in pixels))


def _fit(
    settings: LeRobotConfig, model: str | PolicySpec, data: Sequence[Windows] | Embodiment
) -> tuple[_Fitted, Any]:
    """It also gives the configuration as it was asked for, which may download a backbone."""
    values, earlier, view_size = _inherited(settings.name, model)
    view_size = settings.view_size or view_size
    embodiment = data if isinstance(data, Embodiment) else _one_embodiment(data)
    views = {
        IMAGES + camera.name: View(
            camera=camera.name,
            size=view_size
            or (_UNSEEN_VIEW if isinstance(data, Embodiment) else data[0].dataset.picture_size(camera.name)),
        )
        for camera in embodiment.cameras
    }
    config = library.configure(settings.name, {**values, **settings.config, **_features(embodiment, views)})
    check_acting(config, "policy.config")
    if getattr(config, "use_relative_actions", False):
        raise InputError(
            "Relative actions cannot be trained here. Set policy.config.use_relative_actions=false."
        )
    resolved = settings.model_copy(update={"config": library.values_of(config), "view_size": view_size})
    dumped = stable_dump(TransformConfig(views=views))["views"]
    known = any(
        (robot.embodiment, robot.convention.get("views")) == (embodiment, dumped) for robot in earlier
    )
    return _Fitted(resolved, embodiment, views, known), config


def _inherited(
    name: str, model: str | PolicySpec
) -> tuple[Mapping[str, Any], Sequence[Robot], tuple[int, int] | None]:
    """The starting model's configuration and, if it is ours, its robots and its size of pictures."""
    if model == NEW:
        return {}, (), None
    ours: PolicySpec | Exported | None
    if isinstance(model, PolicySpec):
        origin, ours = "The checkpoint", model
        kind, values = model.settings["name"], model.settings["config"]
    else:
        origin, folder = model, BaseModelRef.find(model, (folders.CONFIG, Exported.FILE)).folder()
        kind, values = folders.read_config(folder, model)
        ours = read_stored(folder / Exported.FILE, Exported) if (folder / Exported.FILE).exists() else None
    if kind != name:
        raise InputError(f"{origin} is LeRobot's {kind}, and the recipe trains {name}. Change either.")
    view_size = ours.settings.get("view_size") if ours else None
    return values, ours.robots if ours else (), (view_size[0], view_size[1]) if view_size else None


def _one_embodiment(data: Sequence[Windows]) -> Embodiment:
    first, *others = (windows.dataset for windows in data)
    for other in others:
        if other.embodiment != first.embodiment:
            raise InputError(
                f"{first.root} and {other.root} are different embodiments, and a LeRobot policy drives one. "
                "Train a policy for each, or Cosmos3 on both."
            )
    return first.embodiment


def _features(embodiment: Embodiment, views: Mapping[str, View]) -> dict[str, Any]:
    inputs = {STATE: {"type": "STATE", "shape": [width(embodiment.state)]}} if embodiment.state else {}
    inputs |= {key: {"type": "VISUAL", "shape": [3, *view.size]} for key, view in views.items()}
    outputs = {ACTION: {"type": "ACTION", "shape": [width(embodiment.action)]}}
    return {"input_features": inputs, "output_features": outputs}
