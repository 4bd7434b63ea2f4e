"""This module builds the cards of the usual replay buffers: UMI's, PushT's, and Diffusion Policy's UR5's."""

import re
from typing import Any

from embodia.datasets.card import Card, CardCamera, CardPart, guess_camera, side_by_side
from embodia.datasets.recording import Recording

_FORMAT = "zarr"
_UMI_FPS = 59.94
_UMI_OPEN_WIDTH = 0.09  # metres
_PUSHT_FPS = 10
_PUSHT_WIDTHS = {"action": 2, "state": 5}
_UR5_WIDTHS = {"action": 6, "robot_eef_pose": 6}
_POSITION = {"name": "position", "meaning": "position", "size": 3, "unit": "m"}
_ROTATION = {"name": "rotation", "meaning": "rotation", "size": 3, "unit": "rad", "rotation": "axis_angle"}
_GRIPPER = {
    "name": "gripper",
    "meaning": "gripper",
    "size": 1,
    "unit": "m",
    "open": _UMI_OPEN_WIDTH,
    "closed": 0,
}
_UMI_PARTS: dict[str, dict[str, Any]] = {
    "eef_pos": _POSITION,
    "eef_rot_axis_angle": _ROTATION,
    "gripper_width": _GRIPPER,
}


def usual_card(first: Recording) -> Card | None:
    """Return the card of the layout that an episode follows, if it is one of the three."""
    widths = {name: values.shape[1] for name, values in first.numbers.items()}
    if widths.items() >= _PUSHT_WIDTHS.items() and "img" in first.pictures:
        return _pusht_card(first)
    if widths.items() >= _UR5_WIDTHS.items() and first.fps:
        return _ur5_card(first, first.fps)
    return _umi_card(first, widths)


def _umi_card(first: Recording, widths: dict[str, int]) -> Card | None:
    hands = [name.removesuffix("_eef_pos") for name in widths if re.fullmatch(r"robot\d+_eef_pos", name)]
    parts = {
        f"{hand}_{stream}": part | {"name": f"{hand}_{part['name']}"}
        for hand in hands
        for stream, part in _UMI_PARTS.items()
    }
    if not parts or any(widths.get(stream) != part["size"] for stream, part in parts.items()):
        return None
    state = tuple(CardPart(**part, source=stream) for stream, part in parts.items())
    assumed = {"state": f"a gripper is fully open at {_UMI_OPEN_WIDTH} m, as in UMI's own scripts."}
    if "action" not in widths:
        action = tuple(part.model_copy(update={"shift": 1}) for part in state)
        assumed["action"] = "the next frame's pose and gripper width, as no command was recorded."
    elif widths["action"] == sum(part.size for part in state):
        action = side_by_side("action", list(parts.values()))
        assumed["action"] = "each hand's position, rotation vector and gripper width, as in the state."
    else:
        return None
    if not first.fps:
        assumed["fps"] = (
            f"{_UMI_FPS}, the rate of UMI's GoPro, as the store names none. Change it with --fps."
        )
    cameras = [guess_camera(name.removesuffix("_rgb"), name) for name in first.pictures]
    on_hands = [hand.replace("robot", "camera") for hand in hands]
    return Card(
        format=_FORMAT,
        robot="umi",
        fps=first.fps or _UMI_FPS,
        cameras=tuple(
            camera.model_copy(update={"view": "wrist"}) if camera.name in on_hands else camera
            for camera in cameras
        ),
        state=state,
        action=action,
        assumed=assumed,
    )


def _pusht_card(first: Recording) -> Card:
    pusher = [{"name": "pusher", "meaning": "position", "size": 2, "unit": "px"}]
    return Card(
        format=_FORMAT,
        robot="pusht",
        fps=_PUSHT_FPS,
        cameras=_cameras(first),
        state=side_by_side("state", pusher),
        action=side_by_side("action", pusher),
        assumed={
            "fps": f"{_PUSHT_FPS}, PushT's rate, as the store names none. Change it with --fps.",
            "state": "only the pusher's position, as in Diffusion Policy. extra.state has the block's.",
        },
    )


def _ur5_card(first: Recording, fps: float) -> Card:
    return Card(
        format=_FORMAT,
        robot="ur5",
        fps=fps,
        cameras=_cameras(first),
        state=side_by_side("robot_eef_pose", [_POSITION, _ROTATION]),
        action=side_by_side("action", [_POSITION, _ROTATION]),
        assumed={
            "robot": "a UR5, which Diffusion Policy's recorder drives. Change it with --set robot=NAME.",
            "action": "the tool's commanded position in m, and its rotation vector.",
        },
    )


def _cameras(first: Recording) -> tuple[CardCamera, ...]:
    return tuple(guess_camera(name, name) for name in first.pictures)
