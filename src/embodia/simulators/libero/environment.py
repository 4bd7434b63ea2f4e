"""This module holds one scene of a LIBERO task, which resets without being rebuilt, and renders on demand.

It gives the same numbers and pictures as LIBERO's `OffScreenRenderEnv` does after its default reset.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from embodia.datasets.readers.libero import Pose, StartScene, fixed_bodies
from embodia.errors import InputError
from embodia.simulators.libero import installation
from embodia.simulators.libero.rendering import Snapshots
from embodia.simulators.libero.tasks import IDLE_STEPS, Task

_IDLE_ACTION = np.array([0, 0, 0, 0, 0, 0, -1.0])  # it holds the arm still, and opens the gripper
_OPEN_FINGERS = np.array([1.0, -1.0])  # robosuite's command to each finger
_STATE_SENSORS = ("robot0_eef_pos", "robot0_eef_quat", "robot0_gripper_qpos")
# With each rebuild, LIBERO draws the openings of drawers and doors once more before it places the fixtures,
# which shifts their random numbers. LeRobot's wrapper has built a scene three times by its first episode.
_BUILDS_BEFORE_FIRST_EPISODE = 3


class Environment:
    """An environment holds one scene, whose episodes do not depend on those before.

    Attributes:
        env: robosuite's environment, which has no renderer.
        snapshots: What the cameras saw when robosuite last read its sensors.
    """

    def __init__(self, task: Task) -> None:
        envs = installation.load()
        from robosuite.utils.observables import Observable, sensor

        self._task = task
        with _seeded(0):
            self._wrapper = envs.env_wrapper.ControlEnv(
                str(task.bddl_file),
                use_camera_obs=False,
                has_offscreen_renderer=False,
                hard_reset=False,
                ignore_done=True,
            )
        self.env: Any = self._wrapper.env
        self.env.object_property_initializers *= _BUILDS_BEFORE_FIRST_EPISODE
        self._unplaced_fixtures = fixed_bodies(self.env.model.get_xml())
        self._marker_colours = self.env.sim.model.site_rgba.copy()
        self._sensed: Mapping[str, np.ndarray] = {}
        for name in self.env.observation_names.difference(_STATE_SENSORS):
            self.env.modify_observable(name, "enabled", False)
        self.snapshots = Snapshots(self.env.sim.model._model, self.env.sim.data._data)

        # robosuite reads its sensors shortly before a step ends, so a later picture would differ.
        @sensor(modality="image")
        def take_snapshots(_: Any) -> int:
            self.snapshots.take()
            return 0

        self.env.add_observable(Observable("snapshots", take_snapshots, sampling_rate=self.env.control_freq))

    def reset(self, seed: int, state: np.ndarray | None) -> None:
        """Start an episode from `state`, or else from a layout that `seed` draws, and let the objects settle.

        In either case the seed places the fixtures.
        """
        self._draw_layout(seed)
        self._set_state(self._wrapper.get_sim_state() if state is None else state)
        for _ in range(IDLE_STEPS):
            self.step(_IDLE_ACTION)

    def restore(self, seed: int, scene: StartScene) -> None:
        """Start an episode in the scene of a demonstration, which has settled already."""
        self._draw_layout(seed)
        size = len(self._wrapper.get_sim_state())
        if len(scene.state) != size:
            raise InputError(
                f"demo_{seed} of {self._task.name} has a state of {len(scene.state)} values, and the task "
                f"has {size}. Its objects or its robot are not the task's, so drop it with `embodia edit`."
            )
        self._place_fixtures(scene.fixed_bodies)
        self._set_state(np.array(scene.state))
        robot = self.env.robots[0]
        robot.gripper.current_action = _OPEN_FINGERS
        robot.controller.update(force=True)  # or else the first action would count from the arm's home

    def _draw_layout(self, seed: int) -> None:
        """Undo what an episode changes outside MuJoCo's state, as a rebuild would, and then reset."""
        # LIBERO puts an object on a fixture by offsets that it measures before it places the fixture.
        self._place_fixtures(self._unplaced_fixtures)
        self.env.sim.model.site_rgba[:] = self._marker_colours  # a stove's burner lights up
        gripper = self.env.robots[0].gripper
        gripper.current_action = np.zeros(gripper.dof)  # it moves on from its last command
        with _seeded(seed):
            self._wrapper.reset()

    def _place_fixtures(self, poses: Mapping[str, Pose]) -> None:
        model = self.env.sim.model
        for fixture in self.env.fixtures:
            pose = poses.get(fixture.root_body)
            if pose:
                body = model.body_name2id(fixture.root_body)
                model.body_pos[body] = pose.pos
                model.body_quat[body] = pose.quat

    def _set_state(self, state: np.ndarray) -> None:
        self._sensed = self._wrapper.set_init_state(state)

    def step(self, action: np.ndarray) -> tuple[float, bool]:
        """Take an action, [7], and return the reward, and whether the task is solved."""
        self._sensed, reward, solved, _ = self.env.step(action)
        return float(reward), bool(solved)

    def state(self) -> np.ndarray:
        """Return the hand's position, its rotation as axis and angle, and both fingers: float32 [8]."""
        from robosuite.utils.transform_utils import quat2axisangle

        position, quaternion, fingers = (self._sensed[name] for name in _STATE_SENSORS)
        return np.concatenate([position, quat2axisangle(quaternion), fingers], dtype=np.float32)

    def close(self) -> None:
        """Free the scene."""
        self._wrapper.close()


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed NumPy's global generator, from which LIBERO draws, and give it back as it was after the block."""
    before = np.random.get_state()
    np.random.seed(seed)
    try:
        yield
    finally:
        np.random.set_state(before)
