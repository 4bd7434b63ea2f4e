"""robomimic's HDF5 tree, which robosuite, LIBERO and Isaac Lab write too: many episodes in one file."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import h5py

from embodia.datasets.card import Card, CardPart, camera, load_card, side_by_side, whole
from embodia.datasets.episode import BadEpisode, reading
from embodia.datasets.readers import Entry, Reader, hdf5
from embodia.datasets.recording import TASK, Recording
from embodia.platform.storage import Source
from embodia.platform.storage.files import natural_order

_RATE = 20
_POSE_COMMAND: list[dict[str, Any]] = [
    {"name": "position", "meaning": "position_delta", "size": 3, "unit": "0.05 m"},
    {"name": "rotation", "meaning": "rotation_delta", "size": 3, "unit": "0.5 rad", "rotation": "axis_angle"},
    {"name": "gripper", "meaning": "gripper", "size": 1, "unit": "command", "open": -1, "closed": 1},
]
_STATE: dict[str, dict[str, Any]] = {
    "obs/robot0_eef_pos": {"name": "position", "meaning": "position", "unit": "m"},
    "obs/robot0_eef_quat": {"name": "rotation", "meaning": "rotation", "unit": "1", "rotation": "quat_xyzw"},
    "obs/robot0_gripper_qpos": {"name": "fingers", "meaning": "other", "unit": "m"},
}


class RobomimicReader(Reader):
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
            data, demo = hdf5.group(file, "data"), hdf5.group(file, f"data/{entry.label}")
            recording = hdf5.read(demo)
            for streams in (recording.numbers, recording.pictures):
                for name in [name for name in streams if name.startswith("next_obs/")]:
                    del streams[name]  # `obs` again, one row later
            settings = _settings(data)
            robots = settings.get("robots", "unknown")
            recording.fps = settings.get("control_freq")
            recording.success = bool(demo.attrs["success"]) if "success" in demo.attrs else None
            recording.texts |= {
                TASK: _instruction(data, demo),
                "robot": (robots if isinstance(robots, str) else "+".join(robots)).lower(),
                "convention": hdf5.text(data.attrs.get("macros_image_convention", "")),
                "controller": _controller(settings),
            }
            yield recording

    def usual_card(self, first: Recording) -> Card | None:
        if "actions" not in first.numbers:
            return None
        if "obs/agentview_rgb" in first.pictures and "obs/ee_ori" in first.numbers:
            upright = first.texts["convention"] == "opencv"
            return load_card("libero").overridden({"pictures.flip": "none"} if upright else {})
        width = first.numbers["actions"].shape[1]
        known = first.texts["controller"] == "OSC_POSE" and width in (6, 7)
        action = (
            side_by_side("actions", _POSE_COMMAND[: width - 4])
            if known
            else whole("action", "actions", width)
        )
        return Card(
            format="robomimic",
            robot=first.texts["robot"],
            fps=first.fps or _RATE,
            cameras=tuple(camera(re.sub(r"^obs/|_image$", "", name), name) for name in first.pictures),
            state=_state(first),
            action=action,
            assumed={}
            if first.fps
            else {"fps": f"{_RATE}, as the file names no rate. Change it with --fps."},
        )


def _settings(data: h5py.Group) -> dict[str, Any]:
    return hdf5.json_attribute(data, "env_args").get("env_kwargs") or hdf5.json_attribute(data, "env_info")


def _instruction(data: h5py.Group, demo: h5py.Group) -> str:
    text = hdf5.json_attribute(demo, "ep_meta").get("lang")
    text = text or hdf5.json_attribute(data, "problem_info").get("language_instruction", "")
    return "".join(text).strip('"')


def _controller(settings: dict[str, Any]) -> str:
    """Its type, where it has robosuite's default scale, on which the action's units rest."""
    controller = settings.get("controller_configs")
    if not isinstance(controller, dict):
        return "unknown"
    controller = controller.get("body_parts", {}).get("right", controller)
    scale = [0.05] * 3 + [0.5] * 3
    relative = controller.get("control_delta", True) and controller.get("input_type", "delta") == "delta"
    return (
        controller.get("type", "") if relative and controller.get("output_max", scale) == scale else "unknown"
    )


def _state(first: Recording) -> tuple[CardPart, ...]:
    widths = {name: values.shape[1] for name, values in first.numbers.items()}
    if _STATE.keys() <= widths.keys():
        return tuple(CardPart(**part, source=name, size=widths[name]) for name, part in _STATE.items())
    # `states` is the simulator's, with the objects' poses, which a policy would not have.
    joints = next((name for name in ("obs/joint_pos", "obs/robot0_joint_pos") if name in widths), None)
    return whole("joints", joints, widths[joints]) if joints else ()
