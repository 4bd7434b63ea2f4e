"""This module converts between situations and the keys of a request, and defines our server's metadata.

It reads the requests of our own client, of openpi's DROID and Aloha clients, and of NVIDIA's DROID client.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from pydantic import NonNegativeInt

from embodia.embodiment import Embodiment, Observation, Situation, width
from embodia.policies.remote import Malformed, wire
from embodia.schema import Schema

STATE = "observation/state"
# DROID's clients send these keys.
JOINTS = "observation/joint_position"
GRIPPER = "observation/gripper_position"
DROID_CAMERAS = [
    "observation/wrist_image_left",
    "observation/exterior_image_1_left",
    "observation/exterior_image_2_left",
]
# NVIDIA's DROID client sends one picture, with the wrist view above two halved exterior ones.
TILED = "observation/image"
REPLY_KEYS = ("actions", "action")  # openpi's and NVIDIA's

_MAX_PROMPT_LENGTH = 2000  # characters
_MAX_PICTURE_SIDE = 8192  # pixels


class ServerMetadata(Schema):
    """This metadata describes the served policy. Our server sends it under `KEY` when a client connects."""

    KEY: ClassVar[str] = "embodia"

    version: int = 1
    identity: str
    step: int | None
    embodiment: Embodiment
    past: NonNegativeInt  # the policy sees this many earlier observations


def request(situation: Situation, embodiment: Embodiment, *, to_embodia: bool) -> dict[str, Any]:
    """Turn a situation into a request. Only Embodia's server gets the seed, the step and the history."""
    *earlier, latest = (_observation_keys(observation, embodiment) for observation in situation.history)
    message = latest | {"prompt": situation.task}
    if to_embodia:
        message |= {"seed": situation.seed, "step": situation.step, "history": earlier}
    return message


def _observation_keys(observation: Observation, embodiment: Embodiment) -> dict[str, Any]:
    """Put an observation under our keys, and an arm's state under DROID's keys too."""
    keys = {f"observation/{camera.name}": observation.pictures[camera.name] for camera in embodiment.cameras}
    if embodiment.state:
        keys[STATE] = observation.state
    joints = _joint_count(embodiment)
    if joints:
        keys[JOINTS] = observation.state[:joints]
        keys[GRIPPER] = observation.state[joints:]
    return keys


def _joint_count(embodiment: Embodiment) -> int:
    """Return the number of joints if the state is one arm's joints and its gripper, and otherwise 0."""
    is_one_arm = [part.meaning for part in embodiment.state] == ["joint_position", "gripper"]
    return embodiment.state[0].size if is_one_arm else 0


def situation(message: Mapping[str, Any], embodiment: Embodiment, past: int, count: int) -> Situation:
    """Turn a request into a situation with `past` earlier observations, or raise `Malformed`.

    `count` is the number of the connection's earlier requests. It stands in for the step if a client sends
    none, so that the policy's noise still varies. A history that is too short repeats its oldest observation.
    """
    prompt = wire.scalar(message.get("prompt"))
    if isinstance(prompt, bytes):
        prompt = prompt.decode(errors="replace")
    if not isinstance(prompt, str) or len(prompt) > _MAX_PROMPT_LENGTH:
        raise Malformed(f"'prompt' must be the task, as text of at most {_MAX_PROMPT_LENGTH} characters.")
    earlier = message.get("history", []) if past else []
    if not isinstance(earlier, list) or not all(isinstance(item, dict) for item in earlier):
        raise Malformed("'history' must be a list of earlier observations, oldest first.")
    history = [_observation(keys, embodiment) for keys in [*earlier[-past:], message]]
    padding = [history[0]] * (past + 1 - len(history))
    seed = _whole_number(message, "seed", default=0)
    step = _whole_number(message, "step", default=count)
    return Situation(prompt, padding + history, seed, step)


def _whole_number(message: Mapping[str, Any], key: str, default: int) -> int:
    value = wire.scalar(message.get(key, default))
    if type(value) is not int or value < 0:
        raise Malformed(f"'{key}' must be a whole number, 0 or more.")
    return value


def _observation(message: Mapping[str, Any], embodiment: Embodiment) -> Observation:
    return Observation(_pictures(message, embodiment), _state(message, embodiment))


def _pictures(message: Mapping[str, Any], embodiment: Embodiment) -> dict[str, np.ndarray]:
    """Return each camera's picture, under whichever family of keys the client uses."""
    sent = dict(message)
    aloha_images = message.get("images")
    if isinstance(aloha_images, dict):
        sent |= {f"images/{name}": picture for name, picture in aloha_images.items()}

    cameras = sorted(
        embodiment.cameras, key=lambda camera: camera.view != "wrist"
    )  # wrist first, as in DROID
    accepted_keys = {
        camera.name: [f"observation/{camera.name}", f"images/{camera.name}"] for camera in cameras
    }
    has_droid_views = [camera.view for camera in cameras] == ["wrist", "exterior", "exterior"]
    names_a_camera = any(key in sent for keys in accepted_keys.values() for key in keys)
    if has_droid_views and not names_a_camera:
        if TILED in sent:
            views = _untiled(_picture(TILED, sent[TILED]))
            return dict(zip(accepted_keys, views, strict=True))
        if DROID_CAMERAS[0] in sent:
            accepted_keys = {name: [key] for name, key in zip(accepted_keys, DROID_CAMERAS, strict=True)}
    return {name: _first_picture(sent, keys) for name, keys in accepted_keys.items()}


def _first_picture(sent: Mapping[str, Any], keys: list[str]) -> np.ndarray:
    """Return the picture under the first of `keys` that was sent."""
    for key in keys:
        if key in sent:
            return _picture(key, sent[key])
    raise _missing(keys[0], sent)


def _picture(key: str, value: Any) -> np.ndarray:
    """Decode a picture as uint8 [height, width, 3]. A client may send it with its channels first."""
    picture = wire.array(key, value)
    has_channels_first = picture.ndim == 3 and picture.shape[0] == 3 and picture.shape[2] != 3
    if has_channels_first:
        picture = picture.transpose(1, 2, 0)
    if picture.dtype != np.uint8 or picture.shape[2:] != (3,) or max(picture.shape) > _MAX_PICTURE_SIDE:
        raise Malformed(
            f"'{key}' is {picture.dtype} {picture.shape}. Send RGB as uint8 (height, width, 3), "
            f"at most {_MAX_PICTURE_SIDE} a side."
        )
    return picture


def _untiled(picture: np.ndarray) -> list[np.ndarray]:
    """Split NVIDIA's tiled picture into the wrist view and the two exterior views, all of one size.

    The halved views are doubled pixel by pixel, so halving them again gives back what was sent.
    """
    rows, columns, _ = picture.shape
    if rows % 3 or columns % 2:
        raise Malformed(f"'{TILED}' is {picture.shape}. Send one view above two halved ones, as in 540x640.")
    wrist, bottom = np.split(picture, [rows // 3 * 2])
    exteriors = [half.repeat(2, axis=0).repeat(2, axis=1) for half in np.split(bottom, 2, axis=1)]
    return [wrist, *exteriors]


def _state(message: Mapping[str, Any], embodiment: Embodiment) -> np.ndarray:
    """Return the robot's state, float32 [state_dim], from our key, or else from DROID's or Aloha's."""
    size = width(embodiment.state)
    if not size:
        return np.zeros(0, np.float32)
    if STATE not in message:
        joints = _joint_count(embodiment)
        if joints and (JOINTS in message or GRIPPER in message):
            positions = _vector(message, JOINTS, joints)
            gripper = _vector(message, GRIPPER, size - joints)
            return np.concatenate([positions, gripper])
        if "state" in message:
            return _vector(message, "state", size)
    return _vector(message, STATE, size)


def _vector(message: Mapping[str, Any], key: str, size: int) -> np.ndarray:
    """Decode the finite numbers under `key` as float32 [size]."""
    if key not in message:
        raise _missing(key, message)
    values = np.atleast_1d(wire.array(key, message[key]))
    if values.ndim > 2 or values.shape[-1] != size:
        raise Malformed(f"'{key}' has the shape {values.shape}, and the policy takes ({size},).")
    with np.errstate(over="ignore"):
        values = values.reshape(-1, size)[-1].astype(np.float32)  # NVIDIA's clients may send earlier rows too
    if not np.isfinite(values).all():
        raise Malformed(f"'{key}' holds a value that is not finite.")
    return values


def _missing(key: str, message: Mapping[str, Any]) -> Malformed:
    sent_keys = ", ".join(map(str, message))
    return Malformed(f"'{key}' is missing. The keys sent are: {sent_keys:.500}.")
