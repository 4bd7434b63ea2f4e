"""This module matches a policy's columns and cameras to a LeRobot robot's keys, by their names."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from pydantic import Field

from embodia.datasets.card import guess_camera
from embodia.embodiment import Embodiment, Meaning, Orientation, Part, Parts, columns, width
from embodia.errors import InputError
from embodia.policies.profile import Profile
from embodia.schema import Schema

# LeRobot has called a motor main_gripper, gripper and gripper.pos.
_AROUND_MOTOR = re.compile(r"^main_|\.pos$")
_POSITION_KEYS = ("*.pos", "*.q")
_VELOCITY_KEYS = ("*.vel", "*_velocity", "*.torque", "delta_*", "remote.*")
_OPTIONAL_SUFFIX = ".torque"  # LeRobot's own commands do not send these either


class Matching(Schema):
    """These settings say what the names of a policy's columns and of a robot's keys leave open."""

    state: tuple[str, ...] | None = None
    """This lists the robot's key, such as `elbow_flex.pos`, for each column of the policy's state, in the
    policy's order. By default the columns are matched by name."""
    action: tuple[str, ...] | None = None
    """This lists the robot's key for each column of the policy's action, in the policy's order. By default
    the columns are matched by name."""
    cameras: dict[str, str] = Field(default_factory=dict)
    """This gives the robot's camera for one of the policy's, as in `match.cameras.top=front`. By default the
    cameras are matched by name."""
    orientation: Orientation | None = None
    """This says how the pictures of the robot's cameras lie: `upside_down` ones have their rows reversed,
    `mirrored` ones their columns, and `rotated_180` ones both. They are then flipped to the orientation that
    the policy states. Without this key nothing is flipped, and a policy that is not `upright` is refused."""
    positions: tuple[str, ...] = ()
    """These patterns, such as `arm_*`, mark action keys as positions, which hold still by repeating their
    last value. You need them only where neither the policy nor a name such as `elbow.pos` tells."""
    velocities: tuple[str, ...] = ()
    """These patterns, such as `base_*`, mark action keys as velocities, which hold still at zero. You need
    them only where neither the policy nor a name such as `wheel.vel` tells."""


@dataclass(frozen=True)
class RobotKeys:
    """These are a robot's keys for the columns and the cameras of an embodiment."""

    state: Sequence[str]
    action: Sequence[str]
    cameras: Mapping[str, str]  # by the embodiment's name
    flips: Mapping[str, tuple[Orientation, Orientation]] = field(default_factory=dict)  # as in `Embodiment`


def match(embodiment: Embodiment, profile: Profile, robot: Any, settings: Matching) -> RobotKeys:
    """Find a key of the LeRobot `robot` for each column and camera, or refuse the policy."""
    sensed = robot.observation_features
    numbers = [key for key, form in sensed.items() if not isinstance(form, tuple)]
    pictures = [key for key, form in sensed.items() if isinstance(form, tuple) and form[2:] == (3,)]
    state = _keys("state", embodiment.state, settings.state or profile.state.names, numbers)
    action = _keys(
        "action", embodiment.action, settings.action or profile.action.names, robot.action_features
    )
    idle = [key for key in robot.action_features if key not in action and not key.endswith(_OPTIONAL_SUFFIX)]
    if idle:
        raise InputError(f"The robot also takes {', '.join(idle)}, for which the policy gives no action.")
    cameras = _cameras(embodiment, pictures, settings.cameras)
    return RobotKeys(state, action, cameras, _flips(embodiment, settings.orientation))


def _flips(embodiment: Embodiment, given: Orientation | None) -> dict[str, tuple[Orientation, Orientation]]:
    """Return the flips from the robot's pictures to the policy's. None is made on a guess."""
    robot = embodiment.unoriented.with_orientations(
        dict.fromkeys(embodiment.orientations, given or "upright")
    )
    flips = embodiment.flips(robot)
    if flips and not given:
        wanted = ", ".join(f"{name} {orientation}" for name, (_, orientation) in flips.items())
        raise InputError(
            f"The policy takes its pictures flipped ({wanted}), and nothing says how the robot's lie. "
            "Say so, as in --set match.orientation=upright."
        )
    return flips


def _keys(vector: str, parts: Parts, names: Sequence[str], offered: Iterable[str]) -> list[str]:
    """Return the offered key for each column of the state or the action. The order is never guessed."""
    if not parts:
        return []
    offered = list(offered)
    fix = (
        f"The robot has {', '.join(offered) or 'none'}. If it is the right robot, list its keys in the order "
        f"of the policy's {width(parts)} columns, as in --set 'match.{vector}=[KEY, ...]'."
    )
    by_motor = {_motor(key): key for key in offered}
    missing = [name for name in names if name not in offered and _motor(name) not in by_motor]
    if missing:
        raise InputError(f"The policy's {vector} has {', '.join(missing)}, which the robot lacks. {fix}")
    keys = [name if name in offered else by_motor[_motor(name)] for name in names]
    if not len(keys) == len(set(keys)) == width(parts):
        raise InputError(f"The {vector} needs {width(parts)} different keys, not {', '.join(keys)}. {fix}")
    return keys


def _motor(name: str) -> str:
    return _AROUND_MOTOR.sub("", name.casefold())


def _cameras(embodiment: Embodiment, offered: Sequence[str], chosen: Mapping[str, str]) -> dict[str, str]:
    by_name = {guess_camera(key, key).name: key for key in offered} | {key: key for key in offered}
    keys = {}
    for camera in embodiment.cameras:
        name = chosen.get(camera.name, camera.name)
        if name not in by_name:
            raise InputError(
                f"The policy needs the camera '{name}', and the robot has {', '.join(offered) or 'none'}. "
                f"Add it to robot.cameras, or choose one, as in --set match.cameras.{camera.name}=KEY."
            )
        keys[camera.name] = by_name[name]
    return keys


def with_meanings(parts: Parts, keys: Sequence[str], robot: Any, settings: Matching) -> Parts:
    """Split each part of the meaning "other" into columns, whose meanings the robot's keys give.

    Refuse a part that contradicts its keys, and a column that leaves the robot no way to hold still.
    """
    resolved = []
    for part, where in columns(parts):
        meanings = {key: _meaning(key, robot, settings) for key in keys[where]}
        if part.meaning == "other":
            resolved += [Part(name=key, size=1, meaning=meaning) for key, meaning in meanings.items()]
            continue
        resolved.append(part)
        is_relative = part.meaning.endswith(("_delta", "_velocity"))
        for key, meaning in meanings.items():
            if meaning == ("joint_position" if is_relative else "joint_velocity"):
                raise InputError(
                    f"The policy gives a {part.meaning} for {key}, where the robot takes a {meaning}. "
                    "Train on recordings of the actions that the robot takes."
                )
    unknown = [part.name for part in resolved if part.meaning == "other"]
    if unknown and not robot.supports_command_hold:
        raise InputError(
            f"The robot could not be held still, as nothing says whether {', '.join(unknown)} are positions "
            "or velocities. List them, as in --set 'match.positions=[KEY, ...]', or in match.velocities."
        )
    return tuple(resolved)


def _meaning(key: str, robot: Any, settings: Matching) -> Meaning:
    """Return what an action key means: by the user's word, or else by LeRobot's habits of naming."""
    rules: list[tuple[Sequence[str], Meaning]] = [
        (settings.positions, "joint_position"),
        (settings.velocities, "joint_velocity"),
        (_POSITION_KEYS, "joint_position"),
        (_VELOCITY_KEYS, "joint_velocity"),
    ]
    for patterns, meaning in rules:
        if any(fnmatchcase(key, pattern) for pattern in patterns):
            return meaning
    return "joint_position" if robot.supports_position_hold else "other"


def is_same_model(name: str, robot: Any) -> bool:
    """Tell whether an embodiment's `robot` may name this LeRobot robot, as "so101" does "so101_follower"."""

    def stem(text: str) -> str:
        return re.sub(r"follower|client|[\W_]|(?<=so)10[01]", "", text.casefold())

    return name == "unknown" or stem(name) == stem(robot.name)
