"""This module settles a LeRobot policy before training.

The policy's base model is a whole LeRobot folder, with processors that suit the data. It is made in the run.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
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
from embodia.policies.lerobot import backbone, cost, folders, library, statistics
from embodia.policies.lerobot.config import LeRobotConfig
from embodia.policies.lerobot.from_lerobot import check_acting
from embodia.policies.lerobot.transform import Transform, TransformConfig, View
from embodia.policies.workload import DecisionCost, Workload
from embodia.schema import stable_dump

NEW = "new"  # as a recipe's model, this means what LeRobot builds from the configuration

_UNSEEN_VIEW = (256, 256)  # for a plan without data


@dataclass(frozen=True)
class _Inherited:
    """A policy takes these from its starting model. Only a model that we trained has robots and a size."""

    config: Mapping[str, Any] = field(default_factory=dict)
    robots: Sequence[Robot] = ()
    view_size: tuple[int, int] | None = None


@dataclass(frozen=True)
class _Fitted:
    """This class holds the settings, completed from the starting model and the data."""

    settings: LeRobotConfig
    requested_config: Any  # LeRobot's configuration as it was asked for, which may download a backbone
    embodiment: Embodiment
    views: dict[str, View]
    trained_before: bool  # whether we trained the starting model, on this robot and these views

    def config(self) -> Any:
        """Return a new copy of LeRobot's configuration, which downloads no backbone."""
        return library.configure(self.settings.name, self.settings.config)

    def processors(self, stats: statistics.Statistics) -> library.Processors:
        """Create processors that normalise with `stats`."""
        return library.create_processors(self.config(), stats, self.settings.view_size)

    def workload(self, dtype: torch.dtype) -> Workload:
        """Estimate the cost of training on one data set, leaving out the decoding of its videos."""
        return cost.estimate(*self.parts_to_trace(), dtype)

    def parts_to_trace(self) -> tuple[Any, Transform, Any]:
        """Return LeRobot's configuration, the transform, and a preprocessor that has seen no data."""
        config = self.config()
        transform = Transform(config, self.embodiment, self.views)
        processors = self.processors(statistics.of_data((), self.embodiment, self.views))
        return config, transform, processors.before


def define(
    settings: LeRobotConfig, model: str | PolicySpec, data: Sequence[Windows], run: Path
) -> PolicySpec:
    """Fit the settings to a starting model and to the data, and write the base model into `run`."""
    fitted = _fit(settings, model, data)
    flops = fitted.workload(torch.float32).samples[0].flops
    stats = statistics.of_data(() if fitted.trained_before else data, fitted.embodiment, fitted.views)
    torch.manual_seed(0)
    if model == NEW:
        weights = settings.backbone_weights
        with backbone.starting_from(weights, fitted.requested_config) if weights else nullcontext():
            policy = library.create(fitted.requested_config)
        policy.config = fitted.config()
        has_random_backbone = getattr(fitted.requested_config, "pretrained_backbone_weights", "") is None
        if has_random_backbone and not weights:
            stats |= statistics.mean_pictures(data, fitted.views)
    else:
        start = model.base if isinstance(model, PolicySpec) else BaseModelRef.find(model, folders.FILES)
        policy = library.load(fitted.config(), start)
        policy.config.pretrained_path = None
        if fitted.trained_before:  # keep the statistics that its weights learnt
            stats |= library.load_processors(policy.config, start.folder(), torch.device("cpu")).statistics
    with filling(run / "base") as folder:
        library.save(policy, fitted.processors(stats), folder)
    config = TransformConfig(views=fitted.views, flops=flops)
    robot = Robot(name=data[0].dataset.name, embodiment=fitted.embodiment, convention=stable_dump(config))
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
    """Estimate what training costs. The data sets differ only in the pixels that must be decoded."""
    fitted = _fit(settings, model, data)
    cameras = [view.camera for view in fitted.views.values()]
    if isinstance(data, Embodiment):
        pixels = [len(cameras) * math.prod(_UNSEEN_VIEW)]
    else:
        pixels = [sum(math.prod(windows.dataset.picture_size(name)) for name in cameras) for windows in data]
    estimate = fitted.workload(dtype)
    [sample] = estimate.samples
    return replace(estimate, samples=tuple(replace(sample, recorded_pixels=count) for count in pixels))


def decision_cost(
    settings: LeRobotConfig, model: str | PolicySpec, embodiment: Embodiment, dtype: torch.dtype
) -> DecisionCost:
    """Estimate what one decision costs in reinforcement learning."""
    return cost.estimate_decision(*_fit(settings, model, embodiment).parts_to_trace(), dtype)


def _fit(settings: LeRobotConfig, model: str | PolicySpec, data: Sequence[Windows] | Embodiment) -> _Fitted:
    """Complete the settings. The recipe's keys override the starting model's, and the data sets the sizes."""
    inherited = _inherited(settings.name, model)
    view_size = settings.view_size or inherited.view_size
    embodiment = data if isinstance(data, Embodiment) else _one_embodiment(data)
    views = {
        IMAGES + camera.name: View(camera=camera.name, size=view_size or _recorded_size(data, camera.name))
        for camera in embodiment.cameras
    }
    values = {**inherited.config, **settings.config, **_features(embodiment, views)}
    config = library.configure(settings.name, values)
    check_acting(config, "policy.config")
    if settings.backbone_weights:
        backbone.check(config)
    if getattr(config, "use_relative_actions", False):
        raise InputError(
            "Relative actions cannot be trained here. Set policy.config.use_relative_actions=false."
        )
    resolved = settings.model_copy(update={"config": library.values_of(config), "view_size": view_size})
    stored_views = stable_dump(TransformConfig(views=views))["views"]
    trained_before = any(
        robot.embodiment in (embodiment, embodiment.unoriented)
        and robot.convention.get("views") == stored_views
        for robot in inherited.robots
    )
    return _Fitted(resolved, config, embodiment, views, trained_before)


def _recorded_size(data: Sequence[Windows] | Embodiment, camera: str) -> tuple[int, int]:
    return _UNSEEN_VIEW if isinstance(data, Embodiment) else data[0].dataset.picture_size(camera)


def _inherited(name: str, model: str | PolicySpec) -> _Inherited:
    """Read the starting model without its weights. Refuse one that is not the LeRobot policy `name`."""
    if model == NEW:
        return _Inherited()
    ours: PolicySpec | Exported | None
    if isinstance(model, PolicySpec):
        origin = "The checkpoint"
        model_name = model.settings["name"]
        config = model.settings["config"]
        ours = model
    else:
        origin = model
        folder = BaseModelRef.find(model, (folders.CONFIG, Exported.FILE)).folder()
        model_name, config = folders.read_config(folder, model)
        side_file = folder / Exported.FILE
        ours = read_stored(side_file, Exported) if side_file.exists() else None
    if model_name != name:
        raise InputError(f"{origin} is LeRobot's {model_name}, and the recipe trains {name}. Change either.")
    if ours is None:
        return _Inherited(config)
    view_size = ours.settings.get("view_size")
    return _Inherited(config, ours.robots, (view_size[0], view_size[1]) if view_size else None)


def _one_embodiment(data: Sequence[Windows]) -> Embodiment:
    """Return the embodiment that all the data sets have, or refuse them if they differ."""
    first, *others = (windows.dataset for windows in data)
    for other in others:
        if other.embodiment.unoriented != first.embodiment.unoriented:  # the stage compares orientations
            raise InputError(
                f"{first.root} and {other.root} are different embodiments, and a LeRobot policy drives one. "
                "Train a policy for each, or Cosmos3 on both."
            )
    return max((windows.dataset.embodiment for windows in data), key=lambda one: len(one.orientations))


def _features(embodiment: Embodiment, views: Mapping[str, View]) -> dict[str, Any]:
    """Return the keys of LeRobot's configuration that give the shapes of a robot's inputs and outputs."""
    inputs = {STATE: {"type": "STATE", "shape": [width(embodiment.state)]}} if embodiment.state else {}
    inputs |= {key: {"type": "VISUAL", "shape": [3, *view.size]} for key, view in views.items()}
    outputs = {ACTION: {"type": "ACTION", "shape": [width(embodiment.action)]}}
    return {"input_features": inputs, "output_features": outputs}
