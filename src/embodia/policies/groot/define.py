"""This module settles a GR00T policy before training.

A model that knows the robot keeps the statistics that its weights learnt. A new robot gets the data's.
"""

from collections.abc import Sequence

import numpy as np

from embodia.datasets.windows import Windows
from embodia.embodiment import Embodiment, Part
from embodia.errors import InputError
from embodia.policies import PolicySpec, Robot
from embodia.policies.base_model import BaseModelRef
from embodia.policies.groot import architecture, folders, lerobot_layout, matching, nvidia_layout
from embodia.policies.groot.architecture import Architecture
from embodia.policies.groot.config import GrootConfig
from embodia.policies.groot.convention import Convention, Inputs, Layout, Quantity, View
from embodia.policies.groot.data_configs import DATA_CONFIGS, DataConfig
from embodia.policies.groot.pretrained import SavedModel, spec_of
from embodia.policies.toolkit import ACTION, STATE, column_statistics, columns, say, width

_NEW_ROBOT = "If the data is of another robot, add --set policy.new_robot=true."
_RELATIVE_MEANINGS = ("joint_delta", "joint_velocity", "position_delta", "rotation_delta")
_WINDOWS_COMPARED = 256


def define(settings: GrootConfig, model: str | PolicySpec, data: Sequence[Windows]) -> PolicySpec:
    """Fit the settings to a starting model and to the data."""
    embodiment = _embodiment_of(data)
    if isinstance(model, PolicySpec):
        base = model.base
        convention = Convention.of(model)
        inputs = _inputs_after_ours(settings, model.robots[0], data)
        convention = convention.model_copy(update={"inputs": inputs})
    else:
        base = BaseModelRef.find(model, folders.FILES)
        saved = SavedModel.at(base.folder(), model, settings)
        if saved.exported:
            convention = saved.convention(_inputs_after_ours(settings, saved.exported.robots[0], data))
        else:
            convention = saved.convention(_inputs_after_theirs(saved, data))
    horizon = convention.architecture.head.action_horizon
    if convention.layout == "lerobot" and settings.chunk != horizon:
        raise InputError(f"LeRobot's GR00T N1.5 has chunks of {horizon}. Set policy.chunk={horizon}.")
    robot = Robot(name=data[0].dataset.name, embodiment=embodiment, convention={})
    return spec_of(settings, base, robot, convention)


def sizes_of(settings: GrootConfig, model: str | PolicySpec) -> Architecture:
    """Return a starting model's sizes, without fetching its weights."""
    if isinstance(model, PolicySpec):
        return Convention.of(model).architecture
    if model == architecture.PUBLISHED_NAME:
        return Architecture.of(architecture.PUBLISHED, architecture.PUBLISHED_EAGLE)
    return SavedModel.at(BaseModelRef.find(model, folders.SMALL_FILES).folder(), model, settings).sizes


def _embodiment_of(data: Sequence[Windows]) -> Embodiment:
    embodiments = [windows.dataset.embodiment for windows in data]
    if len({embodiment.unoriented for embodiment in embodiments}) > 1:
        raise InputError("The data sets are of different embodiments. Train a GR00T policy for each.")
    if not embodiments[0].cameras:
        raise InputError(f"{data[0].dataset.root} has no camera, and GR00T needs one. Add it to the card.")
    return max(embodiments, key=lambda embodiment: len(embodiment.orientations))


def _inputs_after_ours(settings: GrootConfig, robot: Robot, data: Sequence[Windows]) -> Inputs:
    """Continue a policy that was trained here. It holds the projectors of one tag."""
    convention = Convention.model_validate(robot.convention)
    inputs = convention.inputs
    _refuse_other_tag(settings, inputs.tag)
    if settings.new_robot:
        return _new_inputs(settings, convention.layout, inputs.tag, inputs.slot, data)
    if robot.embodiment.unoriented != data[0].dataset.embodiment.unoriented:
        raise InputError(
            f"The model was trained for {robot.name}, whose embodiment is not that of "
            f"{data[0].dataset.root}. {_NEW_ROBOT}"
        )
    _warn_of_other_ranges(inputs, data)
    return inputs


def _inputs_after_theirs(saved: SavedModel, data: Sequence[Windows]) -> Inputs:
    """Continue another trainer's model, which knows the robot if it has statistics for the tag."""
    settings = saved.settings
    if saved.layout == "lerobot":
        tag, slot = lerobot_layout.tag_and_slot(saved.folder)
        _refuse_other_tag(settings, tag)
        tags = [tag]
    else:
        tags = nvidia_layout.tags_in(saved.folder)
        is_plain = len(tags) == 1 and (tags[0] in nvidia_layout.SLOTS or not settings.new_robot)
        tag = settings.embodiment_tag or (tags[0] if is_plain else nvidia_layout.NEW_TAG)
        slot = nvidia_layout.SLOTS.get(tag, 0)
    if settings.new_robot or tag not in tags:
        return _new_inputs(settings, saved.layout, tag, slot, data)
    try:
        inputs = saved.read_inputs(tag, data[0].dataset.embodiment, {})
    except InputError as error:
        raise InputError(f"{error} {_NEW_ROBOT}") from error
    _warn_of_other_ranges(inputs, data)
    views = [_view(view.key, view.camera, data) for view in inputs.views]
    return inputs.model_copy(update={"views": tuple(views)})


def _refuse_other_tag(settings: GrootConfig, tag: str) -> None:
    if settings.embodiment_tag not in (None, tag):
        raise InputError(f"The model was trained under the tag {tag}. Leave out policy.embodiment_tag.")


def _view(key: str, camera: str, data: Sequence[Windows]) -> View:
    return View(key=key, camera=camera, size=data[0].dataset.picture_size(camera))


def _new_inputs(
    settings: GrootConfig, layout: Layout, tag: str, slot: int, data: Sequence[Windows]
) -> Inputs:
    """Take the keys and their statistics from the data, in the form that the layout can store."""
    robot = data[0].dataset.embodiment
    everything = DataConfig(
        *(tuple(one.name for one in items) for items in (robot.cameras, robot.state, robot.action))
    )
    config = DATA_CONFIGS[settings.data_config] if settings.data_config else everything
    keys = settings.cameras or config.video
    cameras = matching.cameras_for(keys, robot, {}, settings.cameras)
    if layout == "lerobot":
        if not robot.state:
            raise InputError("LeRobot's GR00T N1.5 needs a state. Start from a model in NVIDIA's layout.")
        views = [_view(lerobot_layout.PICTURES + camera, camera, data) for camera in sorted(cameras)]
        state = [Quantity(key=STATE, size=width(robot.state), statistics=column_statistics(data, STATE))]
        action = [Quantity(key=ACTION, size=width(robot.action), statistics=column_statistics(data, ACTION))]
    else:
        views = [_view(key, camera, data) for key, camera in zip(keys, cameras, strict=True)]
        state_entries = config.state if settings.state is None else settings.state
        state = matching.located("state", state_entries, _by_part(data, STATE), robot.state)
        action = matching.located(
            "action", settings.action or config.action, _by_part(data, ACTION), robot.action
        )
    return Inputs(tag=tag, slot=slot, views=tuple(views), state=tuple(state), action=tuple(action))


def _by_part(data: Sequence[Windows], key: str) -> dict[str, Quantity]:
    """Describe each part of the data's state or action as one of GR00T's keys."""
    robot = data[0].dataset.embodiment
    parts = robot.state if key == STATE else robot.action
    statistics = column_statistics(data, key) if parts else {}
    return {
        part.name: Quantity(
            key=part.name,
            size=part.size,
            statistics={name: tuple(values[where]) for name, values in statistics.items()},
            rotation=_rotation_type(part),
            absolute=part.meaning not in _RELATIVE_MEANINGS,
        )
        for part, where in columns(parts)
    }


def _rotation_type(part: Part) -> str | None:
    """Return NVIDIA's name for a part's form of rotation, where it has the very same form."""
    if part.rotation == "quat_wxyz":
        return "quaternion"
    return "axis_angle" if (part.rotation, part.unit) == ("axis_angle", "rad") else None


def _warn_of_other_ranges(inputs: Inputs, data: Sequence[Windows]) -> None:
    """Warn where the data leaves the model's old range by more than that range, as other units would."""
    windows = [window for source in data for window in source.spread(_WINDOWS_COMPARED)]
    if not windows:
        return
    vectors = {"action": (inputs.action, np.stack([window.actions[0] for window in windows]))}
    if inputs.state:
        vectors["state"] = (inputs.state, np.stack([window.states[-1] for window in windows]))
    for vector, (quantities, rows) in vectors.items():
        for quantity in quantities:
            if quantity.mode not in ("min_max", "q99", "mean_std") or "min" not in quantity.statistics:
                continue
            low, high = (np.array(quantity.statistics[name]) for name in ("min", "max"))
            values = rows[:, quantity.columns]
            beyond = np.maximum(low - values, values - high).max(axis=0)
            far = np.flatnonzero(beyond > high - low + 1e-6)
            if len(far):
                column = far[0]
                say(
                    f"warning: Column {column} of the {vector}'s {quantity.key} spans "
                    f"{values[:, column].min():.3g} to {values[:, column].max():.3g}, and the model keeps "
                    f"its statistics for {low[column]:.3g} to {high[column]:.3g}. Check the units. "
                    f"{_NEW_ROBOT}"
                )
