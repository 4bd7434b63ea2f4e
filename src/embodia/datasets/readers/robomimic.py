"""This module reads robomimic's HDF5 layout, which robosuite, LIBERO and Isaac Lab write too."""

import hashlib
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
from embodia.datasets.readers import Entry, Reader, hdf5, isaac_lab, libero
from embodia.datasets.recording import TASK, Recording
from embodia.platform.storage import Source
from embodia.platform.storage.files import natural_order

# `embodia record` adds these attributes to the files that it writes in this layout.
ORIGIN = "embodia_origin"  # of a demonstration: the text of its `Origin`
CARD = "embodia_card"  # of the group `data`: the simulator's card, as JSON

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

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._first_conventions: dict[str, str] = {}
        self._stored_card: Card | None = None
        for name in source.ending(*hdf5.SUFFIXES):
            with suppress(BadEpisode), reading(), hdf5.open_file(source, name) as file:
                self._first_conventions = _conventions(file)
                self._stored_card = _stored_card(hdf5.group(file, "data"))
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
            isaac_lab.note_quaternions(recording, file)
            if ORIGIN in demo.attrs:
                recording.episode_id = hdf5.text(demo.attrs[ORIGIN])
            libero.add_start_scene(recording, demo)
            yield recording

    def _check_conventions(self, conventions: Mapping[str, str]) -> None:
        """Refuse a file that the first file's card would describe wrongly, although its shapes fit."""
        for what, value in conventions.items():
            expected = self._first_conventions.get(what, value)
            if value != expected:
                raise BadEpisode(
                    f"its {what} is {value}, and the first file's is {expected}. Ingest it by itself."
                )

    def fitted(self, card: Card) -> Card:
        has_wxyz = self._first_conventions.get(isaac_lab.QUATERNION_ORDER) == "wxyz"
        return isaac_lab.for_wxyz_files(card) if has_wxyz else card

    def usual_card(self, first: Recording) -> Card | None:
        if self._stored_card:
            return self._stored_card
        if "actions" not in first.numbers:
            return None
        is_libero = "obs/agentview_rgb" in first.pictures and "obs/ee_ori" in first.numbers
        if is_libero:
            overrides: dict[str, Any] = {"fps": first.fps} if first.fps else {}
            if first.texts["convention"] == "opencv":
                overrides["pictures.flip"] = "none"
                for camera in ("agentview", "eye_in_hand"):
                    overrides[f"cameras.{camera}.orientation"] = "upright"
            return load_card("libero").overridden(overrides)
        assumed = {}
        if not first.fps:
            assumed["fps"] = f"{_DEFAULT_FPS}, as the file names no rate. Change it with --fps."
        if isaac_lab.QUATERNION_ORDER in self._first_conventions:
            assumed["action"] = isaac_lab.UNKNOWN_ACTIONS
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
        return isaac_lab.rate(simulation["dt"] * simulation["decimation"])
    return _environment_settings(data).get("control_freq")


def _stored_card(data: h5py.Group) -> Card | None:
    """Return the card that `embodia record` stored, but for keys that would lead to other files."""
    values = hdf5.json_attribute(data, CARD)
    return Card.model_validate(values | {"format": "robomimic", "droid_labels": None}) if values else None


def _conventions(file: h5py.File) -> dict[str, str]:
    """Return what a file says about the meaning of its numbers and pictures."""
    data = hdf5.group(file, "data")
    settings = _environment_settings(data)
    conventions = {"picture convention": hdf5.text(data.attrs.get("macros_image_convention", ""))}
    if settings.get("controller_configs"):
        is_delta = _takes_deltas(_controller(settings))
        conventions["kind of action"] = "a delta" if is_delta else "an absolute target"
    card = _stored_card(data)
    if card:
        digest = hashlib.sha256(card.model_dump_json().encode()).hexdigest()[:8]
        conventions["robot"] = f"{card.robot} at {card.fps:g} Hz with the card {digest}"
    conventions |= isaac_lab.conventions(file, data)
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
        return isaac_lab.pose_parts(first.texts["quaternions"], widths.get("obs/gripper_pos"))
    return ()
