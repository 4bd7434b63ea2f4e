"""This module derives a task's card from its action and observation terms, and checks a user's card.

A card names the streams as Isaac Lab's recorder does, so one card serves both `ingest` and the simulator.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from pydantic import Field

from embodia.datasets.card import Card, CardPart, guess_camera, side_by_side
from embodia.datasets.episode import ACTION, BadEpisode
from embodia.datasets.readers import isaac_lab
from embodia.errors import InputError, suggestion
from embodia.schema import Schema

ACTIONS = "actions"  # the stream of the actions
VIEWER = "viewer"  # the stream of the camera that the bridge gives a task without one

_JOINT_ACTIONS = {
    "JointPositionAction": "joint_position",
    "RelativeJointPositionAction": "joint_delta",
    "JointVelocityAction": "joint_velocity",
}
_BINARY_GRIPPERS = ("BinaryJointPositionAction", "BinaryJointVelocityAction", "SurfaceGripperBinaryAction")
_INVERSE_KINEMATICS = "DifferentialInverseKinematicsAction"
_POSITION: dict[str, Any] = {"meaning": "position", "unit": "m"}
_QUATERNION: dict[str, Any] = {"meaning": "rotation", "unit": "1", "rotation": "quat_xyzw"}
# These functions observe the robot itself, or its goal. "{joints}" stands for the unit of the term's joints.
_ROBOT_OBSERVATIONS: dict[str, dict[str, Any]] = {
    "joint_pos": {"meaning": "joint_position", "unit": "{joints}"},
    "joint_pos_rel": {"meaning": "joint_position", "unit": "{joints} from the default"},
    "ee_frame_pos": _POSITION,
    "ee_frame_quat": _QUATERNION,
    "get_eef_pos": _POSITION,
    "get_eef_quat": _QUATERNION,
    "gripper_pos": {"meaning": "other"},
    "generated_commands": {"meaning": "other"},
}


class Term(Schema):
    """A term is a run of columns of Isaac Lab's action, or of its group of observations `policy`."""

    name: str
    size: int
    kind: str  # the name of an action's class, or of an observation's function
    asset: str  # what it drives or observes, by its name in the scene
    slides: tuple[bool, ...] = ()  # for each of its joints, whether it is prismatic
    settings: dict[str, Any] = Field(default_factory=dict)  # an action's configuration
    is_altered: bool = False  # an observation is scaled, modified or stacked over time

    @property
    def joint_unit(self) -> str:
        """The unit of the positions of the term's joints."""
        return " and ".join(dict.fromkeys("m" if slides else "rad" for slides in self.slides))


class Description(Schema):
    """A description is what the bridge reports of a task that it has built."""

    robot: str
    step_seconds: float
    scenes: int
    backend: str
    device: str = ""
    versions: dict[str, str] = Field(default_factory=dict)  # by package
    instruction: str | None = None
    has_expert: bool = False
    actions: tuple[Term, ...]
    observations: tuple[Term, ...]  # without those that show a camera
    is_concatenated: bool  # the observations are the one stream `obs`, and not a stream `obs/TERM` each
    cameras: tuple[str, ...]  # the streams of the RGB sensors
    terminations: tuple[str, ...]  # the names of the terms

    @property
    def action_dim(self) -> int:
        """The number of values in an action."""
        return sum(term.size for term in self.actions)


def derive(task: Description) -> Card:
    """Return the card that follows from a task's terms.

    Where the task has a camera, the state holds only what is known to describe the robot or its goal. Any
    other term may tell where the objects are, which a policy is meant to see for itself.
    """
    robots = {term.asset for term in task.actions}
    has_camera = VIEWER not in task.cameras
    state = [
        part
        for term, part in zip(task.observations, observation_parts(task), strict=True)
        if not has_camera or (term.kind in _ROBOT_OBSERVATIONS and term.asset in robots)
    ]
    return Card(
        format="robomimic",
        robot=task.robot,
        fps=isaac_lab.rate(task.step_seconds),
        cameras=tuple(guess_camera(stream.rpartition("/")[2], stream) for stream in task.cameras),
        state=tuple(state),
        action=side_by_side(ACTIONS, [part for term in task.actions for part in _action_parts(term)]),
    )


def observation_parts(task: Description) -> list[CardPart]:
    """Return a part for each of a task's observation terms."""
    starts = accumulate((term.size for term in task.observations), initial=0)
    parts = []
    for term, start in zip(task.observations, starts, strict=False):
        known = None if term.is_altered else _ROBOT_OBSERVATIONS.get(term.kind)
        keys = {"meaning": "other", "unit": "unknown"} | (known or {})
        keys["unit"] = keys["unit"].format(joints=term.joint_unit)
        place = {"source": "obs", "start": start} if task.is_concatenated else {"source": f"obs/{term.name}"}
        parts.append(CardPart.model_validate({"name": term.name, "size": term.size} | keys | place))
    return parts


def _action_parts(term: Term) -> list[dict[str, Any]]:
    """Return the keys of the parts of an action term."""
    whole = {"name": term.name, "size": term.size}
    if term.kind in _BINARY_GRIPPERS:
        return [whole | {"meaning": "gripper", "unit": "command", "open": 1, "closed": -1}]
    if term.kind == _INVERSE_KINEMATICS:
        return _pose_parts(term)
    if term.kind not in _JOINT_ACTIONS:
        return [whole | {"meaning": "other"}]
    meaning = _JOINT_ACTIONS[term.kind]
    unit = term.joint_unit + ("/s" if meaning == "joint_velocity" else "")
    offset = 0 if term.settings.get("use_zero_offset") else term.settings["offset"]
    if term.settings.get("use_default_offset"):
        offset = "the default"
    return [whole | {"meaning": meaning, "unit": _scaled_unit(unit, term.settings["scale"], offset)}]


def _pose_parts(term: Term) -> list[dict[str, Any]]:
    """Return the position of an inverse-kinematics term, and its rotation if it has one."""
    scales = np.broadcast_to(term.settings["scale"], term.size)
    offsets = np.broadcast_to(term.settings["offset"], term.size)

    def part(name: str, meaning: str, where: slice, unit: str, **keys: str) -> dict[str, Any]:
        unit = _scaled_unit(unit, _single(scales[where]), _single(offsets[where]))
        return {"name": name, "size": len(scales[where]), "meaning": meaning, "unit": unit} | keys

    controller = term.settings["controller"]
    is_relative = controller["use_relative_mode"]
    position = part(f"{term.name}_position", "position_delta" if is_relative else "position", slice(3), "m")
    if controller["command_type"] == "position":
        return [position]
    name = f"{term.name}_rotation"
    if is_relative:
        return [position, part(name, "rotation_delta", slice(3, None), "rad", rotation="axis_angle")]
    return [position, part(name, "rotation", slice(3, None), "1", rotation="quat_xyzw")]


def _single(values: np.ndarray) -> float | list[float]:
    """Return the value that all columns share, or else the list of them."""
    return float(values[0]) if len(set(values)) == 1 else values.tolist()


def _scaled_unit(unit: str, scale: Any, offset: Any) -> str:
    """Return a unit such as "0.5 rad from the default", so that another scale or offset is a misfit."""
    if scale != 1:
        unit = f"{_as_text(scale)} {unit}"
    return f"{unit} from {_as_text(offset)}" if offset else unit


def _as_text(value: Any) -> str:
    return f"{value:g}" if isinstance(value, int | float) else str(value)


def fit(card: Card, task: Description, file: str) -> Card:
    """Return a user's card if the simulator can follow it, and raise `InputError` if not.

    A card without cameras gets the task's, because videos need them.
    """
    derived = derive(task)
    try:
        if not np.isclose(card.fps, derived.fps, rtol=1e-3):
            raise BadEpisode(f"it runs at {derived.fps:g} Hz, and the card says {card.fps:g}. Change `fps`.")
        _check_cameras(card, task)
        _check_columns(card, task)
        _check_rotations(card, [*observation_parts(task), *derived.action])
    except BadEpisode as error:
        raise InputError(f"The card {file} does not fit the task: {error}") from error
    return card.model_copy(update={"cameras": card.cameras or derived.cameras})


def _check_cameras(card: Card, task: Description) -> None:
    for camera in card.cameras:
        if camera.source not in task.cameras:
            raise BadEpisode(f"it has no camera '{camera.source}'. {suggestion(camera.source, task.cameras)}")
        treatment = card.treatment(camera).model_copy(update={"height": None})  # a policy scales for itself
        if treatment.changes_pixels or treatment.shift or camera.orientation not in (None, "upright"):
            raise BadEpisode(f"its pictures are upright RGB and on time. Remove what alters '{camera.name}'.")


def _check_columns(card: Card, task: Description) -> None:
    if any(part.shift for part in card.state + card.action):
        raise BadEpisode("its numbers are on time. Remove each `shift`.")
    if any(part.source == ACTIONS for part in card.state):
        raise BadEpisode(
            f"a state cannot hold the action that is yet to be chosen. Remove '{ACTIONS}' from it."
        )
    numbered = np.arange(task.action_dim)[None]
    columns = card.columns({**_blank_observations(task), ACTIONS: numbered})
    if {part.source for part in card.action} != {ACTIONS} or not np.array_equal(columns[ACTION], numbered):
        raise BadEpisode(f"list the {task.action_dim} columns of '{ACTIONS}' under `action`, in their order.")


def _check_rotations(card: Card, known: Sequence[CardPart]) -> None:
    """Refuse a form that the task's term contradicts, as in a card for the wxyz of Isaac Lab 2."""
    forms = {(part.source, part.start): part.rotation for part in known if part.rotation}
    for part in card.state + card.action:
        form = forms.get((part.source, part.start), part.rotation)
        if part.rotation and part.rotation != form:
            raise BadEpisode(f"'{part.name}' is {form}. Write that; a policy's own form is converted.")


def _blank_observations(task: Description) -> Mapping[str, np.ndarray]:
    """Return a row of zeros for each stream of observations."""
    return {part.source: np.zeros((1, part.start + part.size)) for part in observation_parts(task)}
