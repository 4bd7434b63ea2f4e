"""This module reads robomimic's HDF5 layout, which robosuite, LIBERO and Isaac Lab write too."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import h5py

from embodia.datasets.card import (
    Card,
    CardPart,
    Treatment,
    guess_camera,
    load_card,
    side_by_side,
    unlabelled_part,
)
from embodia.datasets.episode import BadEpisode, reading
from embodia.datasets.readers import Entry, Reader, hdf5
from embodia.datasets.recording import TASK, Recording
from embodia.platform.storage import Source
from embodia.platform.storage.files import natural_order

_DEFAULT_FPS = 20
_RATE_DECIMALS = 4  # a step such as 1/120 s is stored rounded
# An action of 1 moves robosuite's default controller by this much, in metres and then in radians.
_DEFAULT_OUTPUT_MAX = [0.05, 0.05, 0.05, 0.5, 0.5, 0.5]
_POSE_DELTA: list[dict[str, Any]] = [
    {"name": "position", "meaning": "position_delta", "size": 3, "unit": "0.05 m"},
    {"name": "rotation", "meaning": "rotation_delta", "size": 3, "unit": "0.5 rad", "rotation": "axis_angle"},
]
_GRIPPER = {"name": "gripper", "meaning": "gripper", "size": 1, "unit": "command", "open": -1, "closed": 1}
_OSC_POSE_ACTIONS = {6: _POSE_DELTA, 7: [*_POSE_DELTA, _GRIPPER]}  # by the action's width
_END_EFFECTOR_STATE: dict[str, dict[str, Any]] = {
    "obs/robot0_eef_pos": {"name": "position", "meaning": "position", "unit": "m"},
    "obs/robot0_eef_quat": {"name": "rotation", "meaning": "rotation", "unit": "1", "rotation": "quat_xyzw"},
    "obs/robot0_gripper_qpos": {"name": "fingers", "meaning": "other", "unit": "m"},
}
_ISAAC_ENVIRONMENT_TYPE = 2  # robomimic's number for a Gym environment, which Isaac Lab stores
_ISAAC_QUATERNIONS = ("/root_pose", "/eef_quat")  # its streams with these endings hold quaternions


class RobomimicReader(Reader):
    """This reader takes files of many episodes, each of which is a group under `data/`."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._first_conventions: dict[str, str] = {}
        for name in source.ending(*hdf5.SUFFIXES):
            with suppress(BadEpisode), reading(), hdf5.open_file(source, name) as file:
                self._first_conventions = _conventions(file)
                break

    @staticmethod
    def recognises(source: Source) -> bool:
        return "data" in hdf5.top_names(source)

    def episodes(self) -> Iterator[Entry]:
        for name in self.source.ending(*hdf5.SUFFIXES):
            try:
                with reading(), hdf5.open_file(self.source, name) as file:
                    demos = sorted(hdf5.group(file, "data"), key=natural_order)
                entries = [Entry((name,), demo) for demo in demos]
            except BadEpisode as error:
                entries = [Entry((name,), damage=str(error))]
            yield from entries

    @contextmanager
    def open(self, entry: Entry) -> Iterator[Recording]:
        with hdf5.open_file(self.source, entry.file) as file:
            data = hdf5.group(file, "data")
            demo = hdf5.group(file, f"data/{entry.label}")
            recording = hdf5.read(demo)
            _drop_next_observations(recording)
            settings = _environment_settings(data)
            recording.fps = _rate(data)
            recording.success = bool(demo.attrs["success"]) if "success" in demo.attrs else None
            recording.texts |= {
                TASK: _instruction(data, demo),
                "robot": _robot_name(settings),
                "convention": hdf5.text(data.attrs.get("macros_image_convention", "")),
                "controller": _controller_type(settings),
            }
            self._check_conventions(_conventions(file))
            if any(name.endswith(_ISAAC_QUATERNIONS) for name in recording.numbers):
                order = _quaternion_order(file)
                recording.texts["quaternions"] = order
                recording.notes.append(f"Isaac Lab stored its quaternions as {order}, and they are kept so.")
            yield recording

    def _check_conventions(self, conventions: Mapping[str, str]) -> None:
        """Refuse a file that the first file's card would describe wrongly, although its shapes fit."""
        for what, value in conventions.items():
            expected = self._first_conventions.get(what, value)
            if value != expected:
                raise BadEpisode(
                    f"its {what} is {value}, and the first file's is {expected}. Ingest it by itself."
                )

    def usual_card(self, first: Recording) -> Card | None:
        if "actions" not in first.numbers:
            return None
        is_libero = "obs/agentview_rgb" in first.pictures and "obs/ee_ori" in first.numbers
        if is_libero:
            overrides: dict[str, Any] = {"fps": first.fps} if first.fps else {}
            if first.texts["convention"] == "opencv":
                overrides["pictures.flip"] = "none"
            return load_card("libero").overridden(overrides)
        assumed = {}
        if not first.fps:
            assumed["fps"] = f"{_DEFAULT_FPS}, as the file names no rate. Change it with --fps."
        return Card(
            format="robomimic",
            robot=first.texts["robot"],
            fps=first.fps or _DEFAULT_FPS,
            cameras=tuple(guess_camera(re.sub(r"^obs/|_image$", "", name), name) for name in first.pictures),
            state=_state_parts(first),
            action=_action_parts(first),
            pictures=Treatment(flip="vertical" if first.texts["convention"] == "opengl" else None),
            assumed=assumed,
        )


def _drop_next_observations(recording: Recording) -> None:
    """Drop the streams under `next_obs/`, which only repeat `obs/` one row later."""
    for streams in (recording.numbers, recording.pictures):
        for name in list(streams):
            if name.startswith("next_obs/"):
                del streams[name]


def _environment_settings(data: h5py.Group) -> dict[str, Any]:
    """Return the arguments that the environment was made with, from either attribute that may hold them."""
    return hdf5.json_attribute(data, "env_args").get("env_kwargs") or hdf5.json_attribute(data, "env_info")


def _rate(data: h5py.Group) -> float | None:
    """Return robosuite's control rate, or the one that follows from Isaac Lab's physics step."""
    simulation = hdf5.json_attribute(data, "env_args").get("sim_args") or {}
    if simulation.get("dt") and simulation.get("decimation"):
        return round(1 / (simulation["dt"] * simulation["decimation"]), _RATE_DECIMALS)
    return _environment_settings(data).get("control_freq")


def _quaternion_order(file: h5py.File) -> str:
    """Return the order of an Isaac Lab file's quaternions, which changed with the format's first version."""
    return "xyzw" if int(file.attrs.get("format_version", 0)) >= 1 else "wxyz"


def _conventions(file: h5py.File) -> dict[str, str]:
    """Return what a file says about the meaning of its numbers and pictures."""
    data = hdf5.group(file, "data")
    settings = _environment_settings(data)
    conventions = {"picture convention": hdf5.text(data.attrs.get("macros_image_convention", ""))}
    if settings.get("controller_configs"):
        is_delta = _takes_deltas(_controller(settings))
        conventions["kind of action"] = "a delta" if is_delta else "an absolute target"
    if hdf5.json_attribute(data, "env_args").get("type") == _ISAAC_ENVIRONMENT_TYPE:
        conventions["order of quaternions"] = _quaternion_order(file)
    return {what: value for what, value in conventions.items() if value}


def _instruction(data: h5py.Group, demo: h5py.Group) -> str:
    """Return the episode's own instruction, or else the file's."""
    text = hdf5.json_attribute(demo, "ep_meta").get("lang")
    if not text:
        text = hdf5.json_attribute(data, "problem_info").get("language_instruction", "")
    if not text:
        arguments = hdf5.json_attribute(data, "env_args")
        text = arguments.get("lang") or arguments.get("prompt") or ""
    return "".join(text).strip('"')  # it may be stored as a list of pieces


def _robot_name(settings: dict[str, Any]) -> str:
    robots = settings.get("robots", "unknown")
    name = robots if isinstance(robots, str) else "+".join(robots)
    return name.lower()


def _controller(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of the controller of the only or the right arm, which are empty if unknown."""
    controller = settings.get("controller_configs")
    return controller.get("body_parts", {}).get("right", controller) if isinstance(controller, dict) else {}


def _takes_deltas(controller: dict[str, Any]) -> bool:
    return controller.get("control_delta", True) and controller.get("input_type", "delta") == "delta"


def _controller_type(settings: dict[str, Any]) -> str:
    """Return the controller's type if it takes deltas at robosuite's default scale, and "unknown" if not.

    The units of the action rest on that scale.
    """
    controller = _controller(settings)
    has_default_scale = controller.get("output_max", _DEFAULT_OUTPUT_MAX) == _DEFAULT_OUTPUT_MAX
    return controller.get("type", "unknown") if _takes_deltas(controller) and has_default_scale else "unknown"


def _action_parts(first: Recording) -> tuple[CardPart, ...]:
    width = first.numbers["actions"].shape[1]
    if first.texts["controller"] == "OSC_POSE" and width in _OSC_POSE_ACTIONS:
        return side_by_side("actions", _OSC_POSE_ACTIONS[width])
    return unlabelled_part("action", "actions", width)


def _state_parts(first: Recording) -> tuple[CardPart, ...]:
    """Describe the state as the end effector's pose and fingers, or else as the joints, or else as empty.

    The stream `states` is never used: it is the simulator's, with object poses that a policy would not have.
    """
    widths = {name: values.shape[1] for name, values in first.numbers.items()}
    if _END_EFFECTOR_STATE.keys() <= widths.keys():
        return tuple(
            CardPart(**part, source=name, size=widths[name]) for name, part in _END_EFFECTOR_STATE.items()
        )
    for name in ("obs/joint_pos", "obs/robot0_joint_pos"):
        if name in widths:
            return unlabelled_part("joints", name, widths[name])
    if (widths.get("obs/eef_pos"), widths.get("obs/eef_quat")) == (3, 4):
        return _isaac_pose_parts(first.texts["quaternions"], widths.get("obs/gripper_pos"))
    return ()


def _isaac_pose_parts(order: str, fingers: int | None) -> tuple[CardPart, ...]:
    position = {"name": "position", "meaning": "position", "size": 3, "unit": "m"}
    rotation = {
        "name": "rotation",
        "meaning": "rotation",
        "size": 4,
        "unit": "1",
        "rotation": f"quat_{order}",
    }
    pose = side_by_side("obs/eef_pos", [position]) + side_by_side("obs/eef_quat", [rotation])
    return pose + unlabelled_part("fingers", "obs/gripper_pos", fingers) if fingers else pose
