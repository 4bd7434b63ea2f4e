"""This module lets one scene of a simulator stand in for a robot, to rehearse a drive."""

import numpy as np

from embodia.embodiment import Embodiment, Observation, width
from embodia.policies.conversion import Conversion
from embodia.policies.profile import Profile
from embodia.realtime import motion
from embodia.simulators import Scenes, Simulator


class SimulatedRobot:
    """A simulated robot converts between a simulator and the `embodiment` of a policy that fits it."""

    is_simulated = True

    def __init__(self, simulator: Simulator, embodiment: Embodiment, profile: Profile | None = None) -> None:
        self.action_parts = embodiment.action
        self.pose = np.full(width(embodiment.action), np.nan, np.float32)
        self.success: bool | None = False
        self.is_over = False
        self._simulator = simulator
        self._embodiment = embodiment
        self.conversion = Conversion(embodiment, simulator.embodiment, profile)
        self._scenes: Scenes
        self._observation: Observation | None = None  # of the present step, as rendering it again is slow

    def connect(self) -> None:
        self._simulator.setup()

    def start(self, seed: int) -> str:
        variation = self._simulator.variations[0]
        self._scenes = self._simulator.start(self._simulator.scene_seeds([seed], variation), variation)
        self._observation = None
        self.success = False
        self.is_over = False
        return self._scenes.instructions[0]

    def observe(self) -> Observation:
        if self._observation is None:
            [seen] = self._scenes.observe([0])
            pictures = {camera.name: seen.pictures[camera.name].copy() for camera in self._embodiment.cameras}
            self._observation = self.conversion.observation(Observation(pictures, seen.state))
            self.pose = motion.measured_pose(self._embodiment, self._observation.state)
        return self._observation

    def send(self, action: np.ndarray) -> np.ndarray:
        [status] = self._scenes.step([0], self.conversion.actions(action)[None])
        self._observation = None
        self.success = bool(status.success)
        self.is_over = bool(status.success or status.over)
        return action

    def hold(self, pose: np.ndarray | None) -> None:
        if pose is not None:
            self.send(pose)

    def close(self) -> None:
        self._simulator.close()
