"""This module drives a LeRobot robot, and reads a LeRobot teleoperator, in the columns of a policy."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from embodia.embodiment import Observation, Parts, flipped
from embodia.errors import InputError
from embodia.realtime import motion
from embodia.robots import lerobot_devices as devices
from embodia.robots.matching import RobotKeys


class LeRobotRobot:
    """This robot wraps an instance of LeRobot's `Robot`, whose `keys` are matched to a policy's columns."""

    is_simulated = False
    success: bool | None = None

    def __init__(self, device: Any, keys: RobotKeys, action_parts: Parts) -> None:
        self.action_parts = action_parts
        self.pose = np.full(len(keys.action), np.nan, np.float32)
        self._device = device
        self._keys = keys

    @property
    def is_over(self) -> bool:
        from lerobot.robots import episode_ended

        return episode_ended(self._device)

    def connect(self) -> None:
        devices.connect(self._device)

    def start(self, seed: int) -> None:
        from lerobot.robots import start_episode

        with devices.in_use(self._device):
            start_episode(self._device)

    def observe(self) -> Observation:
        with devices.in_use(self._device):
            sensed = self._device.get_observation()
            pictures = {name: _picture(key, sensed[key]) for name, key in self._keys.cameras.items()}
            state = _vector(sensed, self._keys.state)
            measured = np.array([sensed.get(key, np.nan) for key in self._keys.action], np.float32)
        pictures |= {name: flipped(pictures[name], *flip) for name, flip in self._keys.flips.items()}
        self.pose = motion.holding(self.action_parts, measured)
        return Observation(pictures, state)

    def send(self, action: np.ndarray) -> np.ndarray:
        device = self._device
        with devices.in_use(device):
            sent = device.send_action(_by_key(action, self._keys.action))
            # Only these robots promise to report what they sent under the keys that they were given.
            if device.supports_position_hold or device.record_sent_action:
                return _vector(sent, self._keys.action)
        return action

    def hold(self, pose: np.ndarray | None) -> None:
        if self._device.supports_command_hold:
            with devices.in_use(self._device):
                self._device.hold()
        elif pose is not None:
            self.send(pose)

    def close(self) -> None:
        devices.disconnect(self._device)


class Teleoperator:
    """This teleoperator wraps one of LeRobot's, such as a leader arm, that gives a robot's action `keys`."""

    def __init__(self, device: Any, keys: Sequence[str]) -> None:
        from lerobot.common.control_utils import teleop_supports_feedback

        missing = [key for key in keys if key not in device.action_features]
        if missing:
            raise InputError(
                f"The teleoperator {device.name} gives no {', '.join(missing)}. Choose one whose actions are "
                "the robot's, such as its leader arm."
            )
        self.has_motors = teleop_supports_feedback(device)
        self._device = device
        self._keys = keys

    def connect(self) -> None:
        """Open the device. Raise `InputError` if that fails."""
        devices.connect(self._device)

    def action(self) -> np.ndarray:
        """Return what the operator commands now, [action_dim]."""
        with devices.in_use(self._device):
            return _vector(self._device.get_action(), self._keys)

    def move_to(self, pose: np.ndarray) -> None:
        """Move a leader arm that has motors to the robot's pose within two seconds, and hold it there."""
        from lerobot.common.control_utils import teleop_smooth_move_to

        with devices.in_use(self._device):
            teleop_smooth_move_to(self._device, _by_key(pose, self._keys))

    def release(self) -> None:
        """Let the operator move a leader arm that has motors."""
        if self.has_motors:
            with devices.in_use(self._device):
                self._device.disable_torque()

    def close(self) -> None:
        """Let go of the device."""
        devices.disconnect(self._device)


def _by_key(action: np.ndarray, keys: Sequence[str]) -> dict[str, float]:
    return dict(zip(keys, action.tolist(), strict=True))


def _vector(values: Mapping[str, Any], keys: Sequence[str]) -> np.ndarray:
    vector = np.array([float(values[key]) for key in keys], np.float32)
    for key, value in zip(keys, vector, strict=True):
        if not np.isfinite(value):
            raise ValueError(f"{key} reads {value}")
    return vector


def _picture(key: str, value: Any) -> np.ndarray:
    """Copy a camera's picture, whose driver may write the next one into the same memory."""
    picture = np.array(value)
    if picture.dtype != np.uint8 or picture.shape[2:] != (3,):
        raise ValueError(f"the camera {key} gives {picture.dtype} {picture.shape}, and no RGB picture")
    return picture
