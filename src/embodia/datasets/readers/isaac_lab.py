"""This module holds what is particular to Isaac Lab's recordings, which `robomimic.py` reads."""

import h5py

from embodia.datasets.card import Card, CardPart, side_by_side, unlabelled_part
from embodia.datasets.readers import hdf5
from embodia.datasets.recording import Recording

QUATERNION_ORDER = "order of quaternions"  # a convention that each of Isaac Lab's files has, and no other
UNKNOWN_ACTIONS = (
    "no meaning, as Isaac Lab's files give none. To fit the task's simulator, save what "
    "`python -m embodia.simulators.isaaclab TASK` prints, and give it to --card."
)

_RATE_DECIMALS = 4  # a step such as 1/120 s is stored rounded
_ENVIRONMENT_TYPE = 2  # robomimic's number for a Gym environment, which Isaac Lab stores
_QUATERNION_STREAMS = ("/root_pose", "/eef_quat")  # the streams with these endings hold quaternions


def rate(step_seconds: float) -> float:
    """Return the rate of a task whose steps take that long."""
    return round(1 / step_seconds, _RATE_DECIMALS)


def conventions(file: h5py.File, data: h5py.Group) -> dict[str, str]:
    """Return what the files of one data set must agree on. It is empty unless Isaac Lab wrote the file."""
    if hdf5.json_attribute(data, "env_args").get("type") != _ENVIRONMENT_TYPE:
        return {}
    return {QUATERNION_ORDER: _quaternion_order(file)}


def note_quaternions(recording: Recording, file: h5py.File) -> None:
    """Give a recording the order of its quaternions, if it has any of Isaac Lab's."""
    if any(name.endswith(_QUATERNION_STREAMS) for name in recording.numbers):
        order = _quaternion_order(file)
        recording.texts["quaternions"] = order
        recording.notes.append(f"Isaac Lab stored its quaternions as {order}, and they are kept so.")


def _quaternion_order(file: h5py.File) -> str:
    """Return the order of a file's quaternions, which changed with the format's first version."""
    return "xyzw" if int(file.attrs.get("format_version", 0)) >= 1 else "wxyz"


def for_wxyz_files(card: Card) -> Card:
    """Return the card of a task of Isaac Lab 3 as it suits the files of Isaac Lab 2, which have wxyz."""
    keys = [
        f"{vector}.{part.name}.rotation"
        for vector, parts in {"state": card.state, "action": card.action}.items()
        for part in parts
        if part.rotation == "quat_xyzw" and part.source.endswith(("actions", "obs", "eef_quat", "root_pose"))
    ]
    if not keys:
        return card
    assumed = card.assumed | dict.fromkeys(keys, "quat_wxyz, as the files have no `format_version`.")
    return card.overridden(dict.fromkeys(keys, "quat_wxyz")).model_copy(update={"assumed": assumed})


def pose_parts(order: str, fingers: int | None) -> tuple[CardPart, ...]:
    """Return the state of Isaac Lab's manipulation tasks: the end effector's pose, and its fingers."""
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
