"""An arm on a wheel, and its leader, behind LeRobot's interfaces. They note all that they are told."""

import time
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
from lerobot.robots import Robot, RobotConfig
from lerobot.teleoperators import Teleoperator, TeleoperatorConfig


@RobotConfig.register_subclass("mock_arm")
@dataclass(kw_only=True)
class MockArmConfig(RobotConfig):
    keys: list[str] = field(default_factory=lambda: ["wheel.vel", "gripper.pos", "elbow.pos"])
    camera: str = "front"
    height: int = 48
    start: float = 0
    disable_torque_on_disconnect: bool = True


class MockArm(Robot):
    config_class = MockArmConfig
    name = "mock_arm"
    built: ClassVar[list] = []
    clock = time
    on_step = staticmethod(lambda arm: None)  # a test's script, which runs before each observation

    def __init__(self, config):
        super().__init__(config)
        self.config = config
        self.joints = {key: config.start if key.endswith(".pos") else 0.0 for key in config.keys}
        self.commands = []
        self.times = []
        self.connections = 0
        self._connected = False
        self._picture = np.zeros((config.height, 64, 3), np.uint8)
        self.built.append(self)

    @property
    def observation_features(self):
        return self.action_features | {self.config.camera: self._picture.shape}

    @property
    def action_features(self):
        return dict.fromkeys(self.config.keys, float)

    @property
    def is_connected(self):
        return self._connected

    is_calibrated = True

    def connect(self, calibrate=True):
        self._connected = True
        self.connections += 1

    def disconnect(self):
        self._connected = False

    def calibrate(self):
        pass

    def configure(self):
        pass

    def get_observation(self):
        self.on_step(self)
        # The picture shows the elbow, and is drawn into the same memory each time, as some drivers do.
        self._picture[:] = np.clip(100 + self.joints.get("elbow.pos", 0), 0, 255)
        self._picture[0, :, 0] = np.random.default_rng(len(self.commands)).integers(0, 255, 64)
        return self.joints | {self.config.camera: self._picture}

    def send_action(self, action):
        self.joints |= action
        self.commands.append(action)
        self.times.append(self.clock.monotonic())
        return action

    def sent(self, key):
        return np.array([command[key] for command in self.commands])


@TeleoperatorConfig.register_subclass("mock_leader")
@dataclass(kw_only=True)
class MockLeaderConfig(TeleoperatorConfig):
    motors: bool = False


class MockLeader(Teleoperator):
    config_class = MockLeaderConfig
    name = "mock_leader"
    is_calibrated = True
    is_connected = False

    def __init__(self, config):
        super().__init__(config)
        self.config = config
        self.pose = {"elbow.pos": -60.0, "gripper.pos": 5.0, "wheel.vel": 0.0}
        self.is_stiff = False

    @property
    def action_features(self):
        return dict.fromkeys(self.pose, float)

    @property
    def feedback_features(self):
        return self.action_features if self.config.motors else {}

    def connect(self, calibrate=True):
        self.is_connected = True

    def disconnect(self):
        self.is_connected = False

    def calibrate(self):
        pass

    def configure(self):
        pass

    def get_action(self):
        assert not (self.is_stiff and self.has_arrived)
        return dict(self.pose)

    has_arrived = False

    def send_feedback(self, feedback):
        self.pose |= feedback
        self.has_arrived = True

    def enable_torque(self):
        self.is_stiff = True
        self.has_arrived = False

    def disable_torque(self):
        self.is_stiff = False
