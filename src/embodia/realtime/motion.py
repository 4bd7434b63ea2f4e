"""This module makes the actions that no policy gives: holding still, and moving gently to a pose.

A pose here is an action, [action_dim], that would keep the robot where it is. NaN marks an unknown column.
"""

import numpy as np

from embodia.embodiment import Embodiment, Part, Parts, columns, gripper_conversion, width
from embodia.policies.profile import Profile

_ABSOLUTE = ("joint_position", "position", "rotation", "gripper")
_NO_ROTATION = {"quat_xyzw": (0, 0, 0, 1), "quat_wxyz": (1, 0, 0, 0), "rot6d": (1, 0, 0, 0, 1, 0)}
NO_GENTLE_START = (
    "The robot's pose is unknown for some of the action's columns, so those go to the first action at once. "
    "Put the robot near where the demonstrations begin."
)
QUATERNIONS = ("quat_xyzw", "quat_wxyz")


def holding(parts: Parts, last: np.ndarray) -> np.ndarray:
    """Return the pose that keeps a robot still after the action `last`.

    Positions repeat their target, so an arm does not sag and a gripper keeps its grasp. Deltas and velocities
    become zero. A part of the meaning "other" is unknown, as either choice could set the robot moving.
    """
    pose = np.array(last, np.float32)
    for part, where in columns(parts):
        if part.meaning == "other":
            pose[..., where] = np.nan
        elif part.meaning not in _ABSOLUTE:
            pose[..., where] = _NO_ROTATION.get(part.rotation or "", 0)
    return pose


def after_holding(parts: Parts, last: np.ndarray) -> np.ndarray:
    """Return the action that the next step is limited from. An unknown part keeps its last value."""
    pose = holding(parts, last)
    return np.where(np.isnan(pose), last, pose)


def known(pose: np.ndarray) -> np.ndarray | None:
    """Return a pose if all its columns are known, so that it can be sent, and otherwise None."""
    return pose if np.isfinite(pose).all() else None


def measured_pose(embodiment: Embodiment, state: np.ndarray, profile: Profile | None = None) -> np.ndarray:
    """Return the pose that a state shows. The nth arm or gripper of the action is the nth of the state.

    With a `profile`, an arm whose joints have the same names in both goes by those names.
    """
    pose = np.full((*state.shape[:-1], width(embodiment.action)), np.nan, np.float32)
    unused = columns(embodiment.state)
    for part, where in columns(embodiment.action):
        alike = [(sensed, place) for sensed, place in unused if _measures(sensed, part)]
        if alike:
            sensed, place = next((pair for pair in alike if pair[0].name == part.name), alike[0])
            unused.remove((sensed, place))
            pose[..., where] = gripper_conversion((sensed,), (part,))(state[..., place])
            if profile:
                commanded = profile.action.names[where]
                measured = profile.state.names[place]
                if commanded != measured and sorted(commanded) == sorted(measured):
                    pose[..., where] = pose[..., where][..., list(map(measured.index, commanded))]
    return holding(embodiment.action, pose)


def _measures(sensed: Part, commanded: Part) -> bool:
    """Tell whether a part of the state shows where a part of the action stands, in values that convert."""
    if sensed.meaning != commanded.meaning or sensed.size != commanded.size:
        return False
    if sensed.rotation != commanded.rotation:
        return False
    if sensed.open is not None and commanded.open is not None:
        return True
    has_one_known_scale = (sensed.open is None) != (commanded.open is None)
    return sensed.unit == commanded.unit and not (has_one_known_scale and sensed.unit == "unknown")


def towards(parts: Parts, start: np.ndarray, target: np.ndarray, steps: int) -> np.ndarray:
    """Return the first of `steps` even steps that lead from the pose `start` to the action `target`.

    Deltas and velocities are zero on the way. A column that `start` lacks goes to its target at once.
    """
    start, end = ends(parts, start, target)
    action = start + (end - start) / steps
    for part, where in columns(parts):
        if part.rotation in QUATERNIONS:
            action[where] /= np.linalg.norm(action[where])
    return action


def ends(parts: Parts, start: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the two poses between which a straight line is the way from `start` to the action `target`."""
    end = holding(parts, target)
    end = np.where(np.isnan(end), target, end)
    start = holding(parts, start)
    start = np.where(np.isnan(start), end, start)
    for part, where in columns(parts):
        if part.meaning == "rotation":
            start[where] = same_rotation_near(part, start[where], end[where])
    return start, end


def same_rotation_near(part: Part, values: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Write a rotation with the numbers nearest to `target`, so that the way there is the short one."""
    turn = 360 if part.unit == "deg" else 2 * np.pi
    if part.rotation == "euler_xyz":
        return values + turn * np.round((target - values) / turn)
    if part.rotation in QUATERNIONS:
        return values if values @ target >= 0 else -values
    if part.rotation == "axis_angle" and values.any():
        reverse = values * (1 - turn / np.linalg.norm(values))
        return min(values, reverse, key=lambda vector: float(np.linalg.norm(vector - target)))
    return values
