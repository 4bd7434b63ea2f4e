"""ManiSkill's trajectory files: <name>.h5 with <name>.json beside it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from embodia.datasets.card import Card, CardCamera, CardPart
from embodia.datasets.episode import BadEpisode, Episode
from embodia.datasets.readers import Entry
from embodia.errors import InputError
from embodia.platform.files import natural_order, read_json

# The files store no text.
INSTRUCTIONS = {
    "PushCube-v1": "Push the cube to the target",
    "PullCube-v1": "Pull the cube to the target",
    "PickCube-v1": "Pick up the cube and carry it to the target",
    "StackCube-v1": "Stack the red cube on the green cube",
}
_DEFAULT_RATE = 20
_POSITION = {"name": "position", "size": 3, "meaning": "position_delta", "unit": "0.1 m"}
_ROTATION = {
    "name": "rotation",
    "size": 3,
    "meaning": "rotation_delta",
    "unit": "-0.1 rad",
    "rotation": "euler_xyz",
}
_GRIPPER = {"name": "gripper", "size": 1, "meaning": "gripper", "unit": "command", "open": 1, "closed": -1}
_PANDA_ACTIONS: dict[str, list[dict[str, Any]]] = {
    "pd_ee_delta_pos": [_POSITION, _GRIPPER],
    "pd_ee_delta_pose": [_POSITION, _ROTATION, _GRIPPER],  # in 3.0.1 the arm turns against the command
    "pd_joint_delta_pos": [
        {"name": "joints", "size": 7, "meaning": "joint_delta", "unit": "0.1 rad"},
        _GRIPPER,
    ],
    "pd_joint_pos": [{"name": "joints", "size": 7, "meaning": "joint_position", "unit": "rad"}, _GRIPPER],
}
_PANDA_STATE: list[dict[str, Any]] = [
    {"name": "joints", "size": 7, "meaning": "joint_position", "unit": "rad"},
    {"name": "fingers", "size": 2, "meaning": "gripper", "unit": "m", "open": 0.04, "closed": 0},
]


def panda_card(control_mode: str, cameras: Sequence[str], fps: float = _DEFAULT_RATE) -> Card:
    """What a Panda's numbers mean in ManiSkill, in its recordings and in the running simulator alike."""

    def side_by_side(parts: list[dict[str, Any]], source: str) -> tuple[CardPart, ...]:
        starts = np.cumsum([0] + [part["size"] for part in parts]).tolist()
        return tuple(
            CardPart(**part, source=source, start=at) for part, at in zip(parts, starts, strict=False)
        )

    return Card(
        format="maniskill",
        robot="panda",
        fps=fps,
        cameras=tuple(
            CardCamera(name=name, view="wrist" if "hand" in name else "exterior", source=_picture_path(name))
            for name in cameras
        ),
        state=side_by_side(_PANDA_STATE, "obs/agent/qpos"),
        action=side_by_side(_PANDA_ACTIONS[control_mode], "actions"),
        task=("task",),
    )


def _picture_path(camera: str) -> str:
    return f"obs/sensor_data/{camera}/rgb"


class ManiSkillReader:
    def __init__(self, source: Path, card: Card | None) -> None:
        self._files = _trajectory_files(source)
        self._control_mode = next((e["control_mode"] for f in self._files for e in _about(f)["episodes"]), "")
        self.card = card or self._usual_card()

    @staticmethod
    def recognises(source: Path) -> bool:
        return bool(_trajectory_files(source))

    def episodes(self) -> list[Entry]:
        entries = []
        for file in self._files:
            about = _about(file)
            task = about["env_info"]["env_id"]
            entries += [Entry(file, f"traj_{e['episode_id']}", e | {"task": task}) for e in about["episodes"]]
        return entries

    def open(self, entry: Entry) -> Episode:
        mode = entry.key["control_mode"]
        if mode != self._control_mode:
            raise BadEpisode(f"its control mode is {mode}, and the first episode's is {self._control_mode}.")
        try:
            with h5py.File(entry.file) as file:
                numbers, cameras = _read_numbers(file[entry.label]), _cameras(file[entry.label])
        except (OSError, KeyError) as error:
            raise BadEpisode(f"it cannot be read ({error}).") from error
        steps = len(numbers.get("actions", ()))
        pictures = {
            _picture_path(name): _read_pictures(entry.file, f"{entry.label}/{_picture_path(name)}", steps)
            for name in cameras
        }
        texts = {"task": INSTRUCTIONS.get(entry.key["task"], entry.key["task"])}
        return replace(self.card.episode(numbers, pictures, texts), success=entry.key.get("success"))

    def _usual_card(self) -> Card:
        first = self._files[0]
        options = _about(first)["env_info"].get("env_kwargs", {})
        robot = options.get("robot_uids", "panda")
        if robot not in ("panda", "panda_wristcam") or self._control_mode not in _PANDA_ACTIONS:
            raise InputError(
                f"{first} holds {robot} under the control mode '{self._control_mode}'. Without --card, only a "
                f"Panda under one of these is understood: {', '.join(_PANDA_ACTIONS)}."
            )
        rate = options.get("sim_config", {}).get("control_freq", _DEFAULT_RATE)
        for path in self._files:
            try:
                with h5py.File(path) as file:
                    return panda_card(self._control_mode, _cameras(next(iter(file.values()))), rate)
            except (OSError, StopIteration):
                continue  # its episodes are set aside when they are opened
        raise InputError(f"{first} is empty, truncated or not HDF5. Record or copy it again.")


def _about(file: Path) -> dict[str, Any]:
    return read_json(file.with_suffix(".json"))


def _trajectory_files(source: Path) -> list[Path]:
    candidates = source.rglob("*.h5") if source.is_dir() else [source.with_suffix(".h5")]
    files = [
        file
        for file in candidates
        if not any(part.startswith(".") for part in file.relative_to(source.parent).parts[1:])
        and file.with_suffix(".json").is_file()
        and {"env_info", "episodes"} <= _about(file).keys()
    ]
    return sorted(files, key=natural_order)


def _cameras(trajectory: h5py.Group) -> list[str]:
    observations = trajectory.get("obs")
    sensors = observations.get("sensor_data", {}) if isinstance(observations, h5py.Group) else {}
    return [name for name in sensors if "rgb" in sensors[name]]


def _read_numbers(trajectory: h5py.Group) -> dict[str, np.ndarray]:
    numbers = {}

    def visit(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset) and item.ndim in (1, 2):
            # Observations have one row more than actions: the one after the last action.
            numbers[name] = item[:-1] if name.startswith(("obs", "env_states")) else item[:]

    trajectory.visititems(visit)
    if "obs" in numbers:  # the flat form of the state modes starts with the joints
        numbers["obs/agent/qpos"] = numbers["obs"][:, :9]
    return numbers


def _read_pictures(path: Path, name: str, steps: int) -> Iterator[np.ndarray]:
    try:
        with h5py.File(path) as file:
            pictures = file[name]
            block = pictures.chunks[0] if pictures.chunks else 1  # or each chunk is unzipped many times
            for start in range(0, steps, block):
                yield from pictures[start : min(start + block, steps)]
    except OSError as error:
        raise BadEpisode(f"'{name}' cannot be read ({error}).") from error
