"""This module reads and writes what a folder of LeRobot 0.5 says of its robot: features and processors.

The processors are only read as data. Their steps no longer exist in the installed LeRobot.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, PositiveInt
from safetensors.numpy import save_file

from embodia.embodiment import Embodiment, Part
from embodia.errors import InputError
from embodia.policies.groot import architecture, folders, matching
from embodia.policies.groot.config import GrootConfig
from embodia.policies.groot.convention import Inputs, Quantity, View
from embodia.policies.toolkit import ACTION, STATE, read_json, width, write_json
from embodia.policies.torch_toolkit import TensorFiles

PICTURES = "observation.images."
_RENAME = "rename_observations_processor"
_PACK = "groot_pack_inputs_v3"
_UNPACK = "groot_action_unpack_unnormalize_v1"
_STEPS = {_RENAME, _PACK, _UNPACK}
_STEPS |= {"to_batch_processor", "groot_eagle_encode_v3", "groot_eagle_collate_v3", "device_processor"}


class _Feature(BaseModel):
    type: str
    shape: tuple[PositiveInt, ...]


class PolicyFile(BaseModel):
    """This is what counts of LeRobot's config.json."""

    input_features: dict[str, _Feature]
    n_action_steps: PositiveInt
    base_model_path: str
    tokenizer_assets_repo: str
    use_bf16: bool = True


class _Step(BaseModel):
    registry_name: str = "a class of its own"
    config: dict[str, Any] = {}
    state_file: str = ""


class _Processor(BaseModel):
    steps: list[_Step]


class _Packing(BaseModel):
    embodiment_tag: str
    embodiment_mapping: dict[str, int]
    state_horizon: Literal[1]
    formalize_language: Literal[False]


def _steps(folder: Path) -> dict[str, _Step]:
    """Return the steps of both processors by name. Refuse any that would change the numbers unseen."""
    steps = {}
    for name in (folders.PREPROCESSOR, folders.POSTPROCESSOR):
        for step in architecture.read(folder / name, _Processor).steps:
            if step.registry_name not in _STEPS:
                raise InputError(
                    f"{folder / name} has the step {step.registry_name}, which LeRobot's GR00T N1.5 does not "
                    "have. Evaluate that policy behind its own server."
                )
            if not step.config.get("normalize_min_max", True):
                raise InputError(
                    f"{folder / name} turns off normalize_min_max, which LeRobot's GR00T N1.5 always has. "
                    "Evaluate that policy behind its own server."
                )
            steps[step.registry_name] = step
    if _PACK not in steps or not steps[_PACK].state_file:
        raise InputError(f"{folder / folders.PREPROCESSOR} names no file of statistics. Copy it again.")
    return steps


def tag_and_slot(folder: Path) -> tuple[str, int]:
    """Return the embodiment tag, and the index of its projectors. LeRobot gives an unknown tag the first."""
    packing = architecture.parse(_steps(folder)[_PACK].config, _Packing, folder / folders.PREPROCESSOR)
    return packing.embodiment_tag, packing.embodiment_mapping.get(packing.embodiment_tag, 0)


def read_inputs(folder: Path, settings: GrootConfig, robot: Embodiment, sources: Mapping[str, str]) -> Inputs:
    """Match a policy's features and statistics to a robot. LeRobot shows pictures in the order of keys."""
    steps = _steps(folder)
    features = architecture.read(folder / folders.CONFIG, PolicyFile).input_features
    sizes = {key: feature.shape[-2:] for key, feature in features.items() if feature.type == "VISUAL"}
    renames = steps[_RENAME].config.get("rename_map", {}) if _RENAME in steps else {}
    recorded_keys = {new: old for old, new in renames.items() if new in sizes}
    keys = sorted(sizes)
    cameras = matching.cameras_for(
        [recorded_keys.get(key, key) for key in keys], robot, sources, settings.cameras
    )
    views = [View(key=key, camera=camera, size=sizes[key]) for key, camera in zip(keys, cameras, strict=True)]
    file = folder / Path(steps[_PACK].state_file).name
    tag, slot = tag_and_slot(folder)
    return Inputs(
        tag=tag,
        slot=slot,
        views=tuple(views),
        state=(_whole_vector(file, STATE, robot.state),),
        action=(_whole_vector(file, ACTION, robot.action),),
    )


def _whole_vector(file: Path, key: str, parts: tuple[Part, ...]) -> Quantity:
    tensors = TensorFiles([file])
    statistics = {}
    for name in ("min", "max"):
        if f"{key}.{name}" not in tensors:
            raise InputError(f"{file} lacks the statistic {key}.{name}. Copy it again.")
        values = tensors.read(f"{key}.{name}").flatten()
        if len(values) != width(parts) or not values.isfinite().all():
            raise InputError(
                f"{file} has {int(values.isfinite().sum())} finite values for {key}, and the robot has "
                f"{width(parts)}. Give the card of the robot that it was trained for."
            )
        statistics[name] = tuple(values.tolist())
    return Quantity(key=key, size=width(parts), statistics=statistics)


def write(source: Path, out: Path, inputs: Inputs, robot: Embodiment, settings: GrootConfig) -> None:
    """Write the configuration and the processors of a policy that started from the folder `source`."""
    pictures = {view.key: {"type": "VISUAL", "shape": [3, *view.size]} for view in inputs.views}
    config = read_json(source / folders.CONFIG) | {
        "input_features": {STATE: {"type": "STATE", "shape": [width(robot.state)]}} | pictures,
        "output_features": {ACTION: {"type": "ACTION", "shape": [width(robot.action)]}},
        "chunk_size": settings.chunk,
        "n_action_steps": settings.execute or settings.chunk,
    }
    write_json(out / folders.CONFIG, config)
    for name in (folders.PREPROCESSOR, folders.POSTPROCESSOR):
        processor = read_json(source / name)
        for number, step in enumerate(processor["steps"]):
            kind = step["registry_name"]
            if kind == _RENAME:
                renames = step["config"].get("rename_map", {})
                step["config"]["rename_map"] = {old: new for old, new in renames.items() if new in pictures}
            if kind == _UNPACK:
                step["config"]["env_action_dim"] = width(robot.action)
            if kind in (_PACK, _UNPACK):
                step["state_file"] = f"{Path(name).stem}_step_{number}_{kind}.safetensors"
                _save_statistics(out / step["state_file"], (*inputs.state, *inputs.action))
        write_json(out / name, processor)


def _save_statistics(file: Path, quantities: Sequence[Quantity]) -> None:
    arrays = {
        f"{quantity.key}.{name}": np.array(values, np.float32)
        for quantity in quantities
        for name, values in quantity.statistics.items()
    }
    save_file(arrays, file)
