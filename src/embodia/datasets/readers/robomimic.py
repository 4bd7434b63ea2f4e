"""This module reads robomimic's HDF5 layout, which robosuite, LIBERO and Isaac Lab write too."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import h5py

from embodia.datasets.card import Card, CardPart, guess_camera, load_card, side_by_side, unlabelled_part
from embodia.datasets.episode import BadEpisode, reading
from embodia.datasets.readers import Entry, Reader, hdf5
from embodia.datasets.recording import TASK, Recording
from embodia.platform.storage import Source
from embodia.platform.storage.files import natural_order

_DEFAULT_FPS = 20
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


class RobomimicReader(Reader):
    """This reader takes files of many episodes, each of which is a group under `data/`."""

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
            recording.fps = settings.get("control_freq")
            recording.success = bool(demo.attrs["success"]) if "success" in demo.attrs else None
            recording.texts |= {
                TASK: _instruction(data, demo),
                "robot": _robot_name(settings),
                "convention": hdf5.text(data.attrs.get("macros_image_convention", "")),
                "controller": _controller_type(settings),
            }
            yield recording

    def usual_card(self, first: Recording) -> Card | None:
        if "actions" not in first.numbers:
            return None
        is_libero = "obs/agentview_rgb" in first.pictures and "obs/ee_ori" in first.numbers
        if is_libero:
            upright = first.texts["convention"] == "opencv"
            return load_card("libero").overridden({"pictures.flip": "none"} if upright else {})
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


def _instruction(data: h5py.Group, demo: h5py.Group) -> str:
    """Return the episode's own instruction, or else the file's."""
    text = hdf5.json_attribute(demo, "ep_meta").get("lang")
    if not text:
        text = hdf5.json_attribute(data, "problem_info").get("language_instruction", "")
    return "".join(text).strip('"')  # it may be stored as a list of pieces


def _robot_name(settings: dict[str, Any]) -> str:
    robots = settings.get("robots", "unknown")
    name = robots if isinstance(robots, str) else "+".join(robots)
    return name.lower()


def _controller_type(settings: dict[str, Any]) -> str:
    """Return the controller's type if it takes deltas at robosuite's default scale, and "unknown" if not.

    The units of the action rest on that scale.
    """
    controller = settings.get("controller_configs")
    if not isinstance(controller, dict):
        return "unknown"
    controller = controller.get("body_parts", {}).get("right", controller)
    takes_deltas = controller.get("control_delta", True) and controller.get("input_type", "delta") == "delta"
    has_default_scale = controller.get("output_max", _DEFAULT_OUTPUT_MAX) == _DEFAULT_OUTPUT_MAX
    return controller.get("type", "") if takes_deltas and has_default_scale else "unknown"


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
    return ()
