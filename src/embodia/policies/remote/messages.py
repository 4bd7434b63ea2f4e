"""The keys of a request, and the metadata with which our server greets a client."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from pydantic import NonNegativeInt

from embodia.embodiment import Embodiment, Observation, Situation, width
from embodia.policies.remote import Malformed, wire
from embodia.schema import Schema

STATE = "observation/state"
JOINTS, GRIPPER = "observation/joint_position", "observation/gripper_position"  # DROID's clients
DROID_CAMERAS = [
    f"observation/{view}_left" for view in ("wrist_image", "exterior_image_1", "exterior_image_2")
]
TILED = "observation/image"  # NVIDIA's DROID client: the wrist view above two halved exterior ones
REPLY_KEYS = ("actions", "action")  # openpi's and NVIDIA's

_LONGEST_PROMPT = 2000
_LONGEST_SIDE = 8192


class Greeting(Schema):
    KEY: ClassVar[str] = "embodia"

    version: int = 1
    identity: str
    step: int | None
    embodiment: Embodiment
    past: NonNegativeInt


def request(situation: Situation, embodiment: Embodiment, *, ours: bool) -> dict[str, Any]:
    *earlier, now = (_keys(observation, embodiment) for observation in situation.history)
    extras = {"seed": situation.seed, "step": situation.step, "history": earlier} if ours else {}
    return now | {"prompt": situation.task} | extras


def _keys(observation: Observation, embodiment: Embodiment) -> dict[str, Any]:
    keys = {f"observation/{camera.name}": observation.pictures[camera.name] for camera in embodiment.cameras}
    if embodiment.state:
        keys[STATE] = observation.state
    if joints := _joints(embodiment):
        keys |= {JOINTS: observation.state[:joints], GRIPPER: observation.state[joints:]}
    return keys


def _joints(embodiment: Embodiment) -> int:
    """How many there are, if the state is one arm's joints and its gripper."""
    is_an_arm = [part.meaning for part in embodiment.state] == ["joint_position", "gripper"]
    return embodiment.state[0].size if is_an_arm else 0


def situation(message: Mapping[str, Any], embodiment: Embodiment, past: int, count: int) -> Situation:
    """`count` is of the connection's earlier requests. It varies the noise of a client that sends no step."""
    prompt = wire.scalar(message.get("prompt"))
    if isinstance(prompt, bytes):
        prompt = prompt.decode(errors="replace")
    if not isinstance(prompt, str) or len(prompt) > _LONGEST_PROMPT:
        raise Malformed(f"'prompt' must be the task, as text of at most {_LONGEST_PROMPT} characters.")
    earlier = message.get("history", []) if past else []
    if not isinstance(earlier, list) or not all(isinstance(item, dict) for item in earlier):
        raise Malformed("'history' must be a list of earlier observations, oldest first.")
    history = [_observation(keys, embodiment) for keys in [*earlier[-past:], message]]
    history = history[:1] * (past + 1 - len(history)) + history
    return Situation(prompt, history, _natural(message, "seed", 0), _natural(message, "step", count))


def _natural(message: Mapping[str, Any], key: str, default: int) -> int:
    value = wire.scalar(message.get(key, default))
    if type(value) is not int or value < 0:
        raise Malformed(f"'{key}' must be a whole number, 0 or more.")
    return value


def _observation(message: Mapping[str, Any], embodiment: Embodiment) -> Observation:
    return Observation(_pictures(message, embodiment), _state(message, embodiment))


def _pictures(message: Mapping[str, Any], embodiment: Embodiment) -> dict[str, np.ndarray]:
    sent = dict(message)
    if isinstance(nested := message.get("images"), dict):  # openpi's Aloha client
        sent |= {f"images/{name}": picture for name, picture in nested.items()}
    cameras = sorted(embodiment.cameras, key=lambda camera: camera.view != "wrist")
    keys = {camera.name: [f"observation/{camera.name}", f"images/{camera.name}"] for camera in cameras}
    is_droid = [camera.view for camera in cameras] == ["wrist", "exterior", "exterior"]
    if is_droid and not any(key in sent for its_keys in keys.values() for key in its_keys):
        if TILED in sent:
            return dict(zip(keys, _untiled(_picture(TILED, sent[TILED])), strict=True))
        if DROID_CAMERAS[0] in sent:
            keys = {name: [key] for name, key in zip(keys, DROID_CAMERAS, strict=True)}
    pictures = {}
    for name, its_keys in keys.items():
        if (key := next((key for key in its_keys if key in sent), None)) is None:
            raise _missing(its_keys[0], sent)
        pictures[name] = _picture(key, sent[key])
    return pictures


def _picture(key: str, value: Any) -> np.ndarray:
    picture = wire.array(key, value)
    if picture.ndim == 3 and picture.shape[0] == 3 and picture.shape[2] != 3:
        picture = picture.transpose(1, 2, 0)
    if picture.dtype != np.uint8 or picture.shape[2:] != (3,) or max(picture.shape) > _LONGEST_SIDE:
        raise Malformed(
            f"'{key}' is {picture.dtype} {picture.shape}. Send RGB as uint8 (height, width, 3), "
            f"at most {_LONGEST_SIDE} a side."
        )
    return picture


def _untiled(picture: np.ndarray) -> list[np.ndarray]:
    """The halved views are doubled pixel by pixel, so halving them again gives back what was sent."""
    if len(picture) % 3 or picture.shape[1] % 2:
        raise Malformed(f"'{TILED}' is {picture.shape}. Send one view above two halved ones, as in 540x640.")
    top, bottom = np.split(picture, [len(picture) // 3 * 2])
    return [top, *(half.repeat(2, axis=0).repeat(2, axis=1) for half in np.split(bottom, 2, axis=1))]


def _state(message: Mapping[str, Any], embodiment: Embodiment) -> np.ndarray:
    size, joints = width(embodiment.state), _joints(embodiment)
    if not size:
        return np.zeros(0, np.float32)
    if joints and STATE not in message and (JOINTS in message or GRIPPER in message):
        return np.concatenate([_vector(message, JOINTS, joints), _vector(message, GRIPPER, size - joints)])
    return _vector(message, "state" if STATE not in message and "state" in message else STATE, size)


def _vector(message: Mapping[str, Any], key: str, size: int) -> np.ndarray:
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
    return Malformed(f"'{key}' is missing. The keys sent are: {', '.join(map(str, message)):.500}.")
