"""This module reads and writes what a folder of NVIDIA's trainer says of its robot: metadata.json."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, PositiveInt

from embodia.embodiment import Embodiment
from embodia.errors import InputError
from embodia.policies.groot import architecture, folders, matching
from embodia.policies.groot.config import GrootConfig
from embodia.policies.groot.convention import Inputs, Quantity, Statistics, View
from embodia.policies.groot.data_configs import DATA_CONFIGS, DataConfig, split_entry
from embodia.policies.toolkit import read_json, write_json

NEW_TAG = "new_embodiment"
SLOTS = {NEW_TAG: 31, "oxe_droid": 17, "gr1": 24, "agibot_genie1": 26}
_STATISTICS = ("max", "min", "mean", "std", "q01", "q99")


class _Video(BaseModel):
    resolution: tuple[PositiveInt, PositiveInt]  # the width comes first


class _Numbers(BaseModel):
    shape: tuple[PositiveInt, ...]
    absolute: bool = True
    rotation_type: str | None = None


class _Modalities(BaseModel):
    video: dict[str, _Video]
    state: dict[str, _Numbers]
    action: dict[str, _Numbers]


class _Metadata(BaseModel):
    """This is one tag's entry. It has every key of the data set, also those that the model never saw."""

    modalities: _Modalities
    statistics: dict[str, dict[str, Statistics]]

    def quantities(self, vector: str) -> dict[str, Quantity]:
        return {
            key: Quantity(
                key=key,
                size=math.prod(numbers.shape),
                statistics=_finite(self.statistics.get(vector, {}).get(key, {})),
                rotation=numbers.rotation_type,
                absolute=numbers.absolute,
            )
            for key, numbers in getattr(self.modalities, vector).items()
        }

    def has_keys_of(self, config: DataConfig) -> bool:
        return all(
            split_entry(entry)[0] in getattr(self.modalities, modality)
            for modality, entries in config._asdict().items()
            for entry in entries
        )


def _finite(statistics: Statistics) -> Statistics:
    """Leave out statistics with a NaN, which then matter only if a normalisation needs them."""
    return {name: values for name, values in statistics.items() if all(map(math.isfinite, values))}


def tags_in(folder: Path) -> list[str]:
    """List the embodiment tags that a model has statistics for."""
    file = folder / folders.METADATA
    return list(read_json(file)) if file.exists() else []


def read_inputs(
    folder: Path, tag: str, settings: GrootConfig, robot: Embodiment, sources: Mapping[str, str]
) -> Inputs:
    """Match the metadata of `tag` to a robot, by the data config that the settings name or spell out."""
    file = folder / folders.METADATA
    if tag not in SLOTS:
        raise InputError(
            f"{file} has the tag {tag}, and only changed code knows which projectors are its own. Evaluate "
            "that model behind its own server."
        )
    metadata = architecture.parse(read_json(file)[tag], _Metadata, file)
    videos = metadata.modalities.video
    if settings.data_config:
        config = DATA_CONFIGS[settings.data_config]
    elif settings.cameras and settings.state is not None and settings.action:
        config = DataConfig(settings.cameras, settings.state, settings.action)
    else:
        raise _ask_for_data_config(folder, metadata)
    keys = config.video
    if settings.data_config and not set(keys) <= videos.keys():
        if not settings.cameras:
            raise InputError(
                f"The data config {settings.data_config} takes the pictures {', '.join(keys)}, and {file} "
                f"has {', '.join(videos)}. Choose another, or list the robot's cameras as policy.cameras."
            )
        keys = settings.cameras
    any_video = next(iter(videos.values()), _Video(resolution=(224, 224)))
    cameras = matching.cameras_for(keys, robot, sources, settings.cameras)
    views = [
        View(key=key, camera=camera, size=videos.get(key, any_video).resolution[::-1])
        for key, camera in zip(keys, cameras, strict=True)
    ]
    state = config.state if settings.state is None else settings.state
    action = settings.action or config.action
    return Inputs(
        tag=tag,
        slot=SLOTS[tag],
        views=tuple(views),
        state=tuple(matching.located("state", state, metadata.quantities("state"), robot.state)),
        action=tuple(matching.located("action", action, metadata.quantities("action"), robot.action)),
    )


def _ask_for_data_config(folder: Path, metadata: _Metadata) -> InputError:
    fitting = [name for name, config in DATA_CONFIGS.items() if metadata.has_keys_of(config)]
    built_in = f"Give it as --set policy.data_config=NAME, where {' or '.join(fitting)} would fit. "
    keys = metadata.modalities
    return InputError(
        f"{folder} does not record the data config that it was trained with. {built_in if fitting else ''}"
        f"For one of your own, give policy.cameras (it knows {', '.join(keys.video)}), policy.state (of "
        f"{', '.join(keys.state)}) and policy.action (of {', '.join(keys.action)})."
    )


def write(source: Path, out: Path, inputs: Inputs, robot: Embodiment, settings: GrootConfig) -> None:
    """Write the configuration and the metadata of a policy that started from the folder `source`."""
    config = read_json(source / folders.CONFIG)
    head = config["action_head_cfg"]
    config["action_horizon"] = head["action_horizon"] = settings.chunk
    head["num_inference_timesteps"] = settings.sampling_steps or head["num_inference_timesteps"]
    write_json(out / folders.CONFIG, config)

    videos = {
        view.key: {"resolution": view.size[::-1], "channels": 3, "fps": robot.fps} for view in inputs.views
    }
    modalities: dict[str, Any] = {"video": videos}
    statistics = {}
    for vector, quantities in (("state", inputs.state), ("action", inputs.action)):
        modalities[vector] = {
            one.key: {
                "absolute": one.absolute,
                "rotation_type": one.rotation,
                "shape": [one.size],
                "continuous": True,
            }
            for one in quantities
        }
        statistics[vector] = {
            one.key: {name: one.statistics[name] for name in _STATISTICS if name in one.statistics}
            for one in quantities
        }
    entry = {"statistics": statistics, "modalities": modalities, "embodiment_tag": inputs.tag}
    write_json(out / folders.METADATA, {inputs.tag: entry})
