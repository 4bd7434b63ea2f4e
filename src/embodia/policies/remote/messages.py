"""This module converts between situations and the keys of a request.

It reads the requests of our own client, of openpi's DROID and Aloha clients, and of NVIDIA's DROID client.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from embodia.embodiment import Embodiment, Observation, Situation, width
from embodia.policies.remote import Malformed, pictures, wire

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

# A request may ask for real-time chunking with these keys.
WHOLE_CHUNK = "whole_chunk"
PREVIOUS_ACTIONS = "previous_actions"

_MAX_PROMPT_LENGTH = 2000  # characters


def request(
    situation: Situation, embodiment: Embodiment, *, to_embodia: bool, jpeg: bool = False
) -> dict[str, Any]:
    """Turn a situation into a request. Any server but Embodia's gets only the observation and the prompt."""
    *earlier, latest = (_observation_keys(observation, embodiment, jpeg) for observation in situation.history)
    message = latest | {"prompt": situation.task}
    if to_embodia:
        message |= {"seed": situation.seed, "step": situation.step, "history": earlier}
        if situation.previous_actions is not None and len(situation.previous_actions):
            message |= {PREVIOUS_ACTIONS: situation.previous_actions, "delay": situation.delay}
    return message


def _observation_keys(observation: Observation, embodiment: Embodiment, jpeg: bool) -> dict[str, Any]:
    """Put an observation under our keys, and an arm's state under DROID's keys too."""
    keys: dict[str, Any] = {}
    for camera in embodiment.cameras:
        picture = observation.pictures[camera.name]
        keys[f"observation/{camera.name}"] = pictures.as_jpeg(picture) if jpeg else picture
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
    task = prompt(message)
    earlier = message.get("history", []) if past else []
    if not isinstance(earlier, list) or not all(isinstance(item, dict) for item in earlier):
        raise Malformed("'history' must be a list of earlier observations, oldest first.")
    history = [_observation(keys, embodiment) for keys in [*earlier[-past:], message]]
    padding = [history[0]] * (past + 1 - len(history))
    seed = _whole_number(message, "seed", default=0)
    step = _whole_number(message, "step", default=count)
    delay = _whole_number(message, "delay", default=0)
    return Situation(task, padding + history, seed, step, _previous_actions(message, embodiment), delay)


def prompt(message: Mapping[str, Any]) -> str:
    """Return a request's instruction, or raise `Malformed`."""
    text = wire.scalar(message.get("prompt"))
    if isinstance(text, bytes):
        text = text.decode(errors="replace")
    if not isinstance(text, str) or len(text) > _MAX_PROMPT_LENGTH:
        raise Malformed(f"'prompt' must be the task, as text of at most {_MAX_PROMPT_LENGTH} characters.")
    return text


def wants_whole_chunk(message: Mapping[str, Any]) -> bool:
    """Tell whether a request asks for every predicted action, or raise `Malformed`."""
    wanted = wire.scalar(message.get(WHOLE_CHUNK, False))
    if not isinstance(wanted, bool):
        raise Malformed(f"'{WHOLE_CHUNK}' must be true or false.")
    return wanted


def _previous_actions(message: Mapping[str, Any], embodiment: Embodiment) -> np.ndarray | None:
    """Decode the rest of the chunk that is playing as float32 [steps, action_dim], if there is any."""
    sent = message.get(PREVIOUS_ACTIONS)
    if sent is None or wire.has_no_rows(sent):
        return None
    actions = wire.array(PREVIOUS_ACTIONS, sent)
    action_dim = width(embodiment.action)
    if actions.shape[1:] != (action_dim,):
        raise Malformed(
            f"'{PREVIOUS_ACTIONS}' has the shape {actions.shape}, and the policy takes (steps, {action_dim})."
        )
    return _finite(PREVIOUS_ACTIONS, actions)


def _whole_number(message: Mapping[str, Any], key: str, default: int) -> int:
    value = wire.scalar(message.get(key, default))
    if type(value) is not int or value < 0:
        raise Malformed(f"'{key}' must be a whole number, 0 or more.")
    return value


def _observation(message: Mapping[str, Any], embodiment: Embodiment) -> Observation:
    return Observation(_pictures(message, embodiment), _state(message, embodiment))


def flattened(message: Mapping[str, Any]) -> dict[str, Any]:
    """Return a request with the pictures of Aloha's map `images` under keys such as "images/cam_high"."""
    images = message.get("images")
    by_key = (
        {f"images/{name}": picture for name, picture in images.items()} if isinstance(images, dict) else {}
    )
    return {**message, **by_key}


def _pictures(message: Mapping[str, Any], embodiment: Embodiment) -> dict[str, np.ndarray]:
    """Return each camera's picture, under whichever family of keys the client uses."""
    sent = flattened(message)
    cameras = sorted(embodiment.cameras, key=lambda camera: camera.view != "wrist")  # DROID's order
    accepted_keys = {
        camera.name: [f"observation/{camera.name}", f"images/{camera.name}"] for camera in cameras
    }
    has_droid_views = [camera.view for camera in cameras] == ["wrist", "exterior", "exterior"]
    names_a_camera = any(key in sent for keys in accepted_keys.values() for key in keys)
    if has_droid_views and not names_a_camera:
        if TILED in sent:
            views = pictures.untiled(TILED, pictures.read(TILED, sent[TILED]))
            return dict(zip(accepted_keys, views, strict=True))
        if DROID_CAMERAS[0] in sent:
            accepted_keys = {name: [key] for name, key in zip(accepted_keys, DROID_CAMERAS, strict=True)}
    return {name: _first_picture(sent, keys) for name, keys in accepted_keys.items()}


def _first_picture(sent: Mapping[str, Any], keys: list[str]) -> np.ndarray:
    """Return the picture under the first of `keys` that was sent."""
    for key in keys:
        if key in sent:
            return pictures.read(key, sent[key])
    raise _missing(keys[0], sent)


def _state(message: Mapping[str, Any], embodiment: Embodiment) -> np.ndarray:
    """Return the robot's state, float32 [state_dim], from our key, or else from DROID's or Aloha's."""
    size = width(embodiment.state)
    if not size:
        return np.zeros(0, np.float32)
    if STATE not in message:
        joints = _joint_count(embodiment)
        if joints and (JOINTS in message or GRIPPER in message):
            positions = vector(message, JOINTS, joints)
            gripper = vector(message, GRIPPER, size - joints)
            return np.concatenate([positions, gripper])
        if "state" in message:
            return vector(message, "state", size)
    return vector(message, STATE, size)


def vector(message: Mapping[str, Any], key: str, size: int) -> np.ndarray:
    """Decode the finite numbers under `key` as float32 [size]."""
    if key not in message:
        raise _missing(key, message)
    values = np.atleast_1d(wire.array(key, message[key]))
    if values.ndim > 2 or values.shape[-1] != size:
        raise Malformed(f"'{key}' has the shape {values.shape}, and the policy takes ({size},).")
    return _finite(key, values.reshape(-1, size)[-1])  # NVIDIA's clients may send earlier rows too


def _finite(key: str, values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        values = values.astype(np.float32)
    if not np.isfinite(values).all():
        raise Malformed(f"'{key}' holds a value that is not finite.")
    return values


def _missing(key: str, message: Mapping[str, Any]) -> Malformed:
    sent_keys = ", ".join(map(str, message))
    return Malformed(f"'{key}' is missing. The keys sent are: {sent_keys:.500}.")
