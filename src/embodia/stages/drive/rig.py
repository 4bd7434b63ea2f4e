"""This module paces a robot at its control rate, and keeps it still whenever nothing drives it."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from embodia.embodiment import Observation
from embodia.realtime import motion
from embodia.robots import Robot
from embodia.stages.drive.keys import PAUSE, STOP, Keys


class Rig:
    """A rig is a connected robot with its clock. Each step is one `observe`, and then one command."""

    def __init__(self, robot: Robot, fps: float, keys: Keys, watch: Callable[[Observation], None]) -> None:
        self.robot = robot
        self.fps = fps
        self.keys = keys
        self.command = robot.pose  # the latest action that the robot took, or else where it stands
        self._watch = watch
        self._latest: Observation | None = None
        self._next_step = time.monotonic()

    def observe(self) -> Observation:
        """Wait for the next step, and return what the robot senses."""
        period = 1 / self.fps
        wait = self._next_step - time.monotonic()
        if wait > 0:
            time.sleep(wait)
        elif wait < -period:  # catching up would send a burst of actions
            self._next_step = time.monotonic()
        self._next_step += period
        observation = self.robot.observe()
        if observation is not self._latest:  # a simulator that stands by has no new one, and is not frozen
            self._watch(observation)
        self._latest = observation
        return observation

    def begin(self) -> Observation:
        """Observe a robot that has had no command yet, and take the pose in which it stands for one."""
        observation = self.observe()
        self.command = self.robot.pose
        return observation

    def send(self, action: np.ndarray) -> np.ndarray:
        """Send an action, and return it as the robot took it."""
        self.command = self.robot.send(action)
        return self.command

    def hold(self) -> np.ndarray | None:
        """Keep the robot still for this step, and return the action that says so, if it is known."""
        self.command = motion.after_holding(self.robot.action_parts, self.command)
        pose = motion.known(motion.holding(self.robot.action_parts, self.command))
        self.robot.hold(pose)
        return pose

    def stand_by(self) -> None:
        """Keep the robot still outside an episode's time. A simulator just takes no step."""
        if not self.robot.is_simulated:
            self.hold()

    def idle(self) -> None:
        """Let one step pass with the robot standing by."""
        if self.robot.is_simulated:
            time.sleep(1 / self.fps)
        else:
            self.observe()
            self.hold()

    def wait_for[Result](self, future: Future[Result]) -> Result:
        """Stand by until a result is there, unless the operator stops."""
        while not future.done():
            self.keys.raise_if_stopped()
            self.idle()
        return future.result()

    def finish[Result](self, work: Callable[[], Result]) -> Result:
        """Stand by while another thread does some work, which neither a stop nor a fault breaks off."""
        with ThreadPoolExecutor(1) as thread:
            future = thread.submit(work)
            while not future.done():
                self.idle()
        return future.result()

    def move_to(self, target: Callable[[], np.ndarray], seconds: float) -> bool:
        """Move gently to a pose, which may itself move. Return False if a key has stopped that on the way."""
        for remaining in range(max(round(seconds * self.fps), 1), 0, -1):
            self.observe()
            if self.keys.pressed() in (STOP, PAUSE):
                self.hold()
                return False
            self.send(motion.towards(self.robot.action_parts, self.command, target(), remaining))
        return True
