"""This module works out the robot and the rate of a ManiSkill trajectory.

ManiSkill stores only the arguments that the user passed, so a task's own robot and rate are not among them.
"""

import re
from collections.abc import Mapping
from typing import Any

import h5py
import numpy as np

JOINTS = "obs/agent/qpos"
UNKNOWN_ROBOT = "unknown"
PANDA_JOINT_COUNT = 9  # seven joints and two fingers

_ARTICULATIONS = "env_states/articulations"
_ROOT_WIDTH = 13  # an articulation's state has the pose and velocity of its root, then qpos, then qvel
_FLAT_OBSERVATIONS = ("obs", "obs/state")  # these start with the joints
_AGENT_SUFFIX = re.compile(r"-agent-\d+$")  # follows the robot's name if a task has several
_JOINT_COUNTS = {"panda": 9, "panda_wristcam": 9, "panda_stick": 7, "so100": 6, "so101": 6}
_DEFAULT_RATE = 20
# These are the tasks with another robot than a Panda, or another rate, by a pattern of their names.
_TASK_ROBOTS = {"SO-?100": "so100", "SO-?101": "so101", "WidowXAI": "widowxai", "^PushT-|Draw": "panda_stick"}
_TASK_RATES = {"^MS-Hopper": 25, "^MS-(Humanoid|Ant)": 40, "^(Put|Stack).*Scene-v1$": 5}


def is_panda(robot: str) -> bool:
    """Tell whether a robot is the Panda with its own hand."""
    return robot in ("panda", "panda_wristcam")


def stored_rate(arguments: Mapping[str, Any]) -> float | None:
    """Return the control rate in the arguments of an environment. Earlier releases name it differently."""
    for settings in (arguments.get("sim_config"), arguments.get("sim_cfg"), arguments):
        if isinstance(settings, Mapping) and settings.get("control_freq"):
            return float(settings["control_freq"])
    return None


def default_rate(task: str) -> float:
    """Return the control rate that a task has unless the user sets another."""
    return next((rate for pattern, rate in _TASK_RATES.items() if re.search(pattern, task)), _DEFAULT_RATE)


def join_agents(numbers: dict[str, np.ndarray]) -> None:
    """Put the actions and the joints of several robots side by side, as the simulator does."""
    for joined, pattern in (("actions", r"actions/.+-(\d+)"), (JOINTS, r"obs/agent/.+-(\d+)/qpos")):
        matches = filter(None, (re.fullmatch(pattern, name) for name in numbers))
        names = [match[0] for match in sorted(matches, key=lambda match: int(match[1]))]
        if names:
            numbers[joined] = np.hstack([numbers[name] for name in names])


def robot_name(
    arguments: Mapping[str, Any], task: str, trajectory: h5py.Group, numbers: Mapping[str, np.ndarray]
) -> str | None:
    """Return the robot that the arguments, the stored states or the task name, or None if none does."""
    named = arguments.get("robot_uids")
    if named:
        return named if isinstance(named, str) else "+".join(named)
    # The file lists articulations as they were made, which puts the robots before any furniture.
    stored = trajectory[_ARTICULATIONS] if any(name.startswith(_ARTICULATIONS) for name in numbers) else ()
    articulations = [name for name in stored if f"{_ARTICULATIONS}/{name}" in numbers]
    agents = [_AGENT_SUFFIX.sub("", name) for name in articulations if _AGENT_SUFFIX.search(name)]
    if agents:
        return "+".join(agents)
    candidates = [name for name in articulations if name in _JOINT_COUNTS] + articulations
    candidates += [robot for pattern, robot in _TASK_ROBOTS.items() if re.search(pattern, task)]
    if not candidates:
        return None
    return "panda" if is_panda(candidates[0]) else candidates[0]


def add_joints(numbers: dict[str, np.ndarray], robot: str) -> None:
    """Add the stream `JOINTS` to a trajectory whose observations are flat, if its robot's are known."""
    flat = next((numbers[name] for name in _FLAT_OBSERVATIONS if name in numbers), None)
    if flat is None or JOINTS in numbers:
        return
    articulation = numbers.get(f"{_ARTICULATIONS}/{robot}")
    if robot in _JOINT_COUNTS:
        numbers[JOINTS] = flat[:, : _JOINT_COUNTS[robot]]
    elif articulation is not None:
        count = (articulation.shape[1] - _ROOT_WIDTH) // 2
        numbers[JOINTS] = articulation[:, _ROOT_WIDTH : _ROOT_WIDTH + count]
