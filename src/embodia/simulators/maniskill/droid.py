"""This module gives ManiSkill's tasks DROID's embodiment: joint positions at 15 Hz, and three cameras."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, cast

import numpy as np

from embodia.datasets.readers.maniskill import DROID, DROID_ACTION, DROID_PREFIX, DROID_STATE
from embodia.embodiment import Embodiment, Observation
from embodia.errors import InputError
from embodia.simulators import Scenes, Status, Take, TellsSubtasks
from embodia.simulators.maniskill import environment
from embodia.simulators.maniskill.experts import EXPERTS, ActionConverter
from embodia.simulators.maniskill.simulator import ManiSkill

_PHYSICS_RATE = 120  # Hz
_STEP_LIMIT = 225  # 15 s: DROID's operators are far slower than ManiSkill's limits allow
_HEIGHT = 180
_WIDTH = 320
_FIELD_OF_VIEW = 1.0  # radians
_HAND_LINK = "panda_hand"
_ARM_JOINTS = 7
_FINGER_JOINTS = 2
_STATE_DIM = _ARM_JOINTS + 1  # one finger stands for the gripper
# Each camera's position, target and up direction: one in the hand's frame, then the robot's left and right.
_VIEWS = (
    ((0.08, 0, 0.0), (0, 0, 0.2), (1, 0, 0)),
    ((-0.15, 0.5, 0.35), (0, 0, 0.1), (0, 0, 1)),
    ((-0.15, -0.5, 0.35), (0, 0, 0.1), (0, 0, 1)),
)
_METRES_PER_ACTION = 0.06  # this makes an expert slower here than under end-effector control


class ManiSkillDroid(ManiSkill):
    """This simulator runs any task for one Panda with DROID's cameras, and with absolute joint actions."""

    def __init__(self, task: str, options: Mapping[str, Any]) -> None:
        super().__init__(task, options)
        if self.options.control_mode or self.options.as_registered or self.options.extra_state:
            raise InputError(
                "maniskill-droid has DROID's control, state and cameras. For others, use maniskill."
            )
        if self.task not in EXPERTS:
            robots = environment.registered_tasks()[self.task].cls.SUPPORTED_ROBOTS or ()
            if not any(robot in ("panda", "panda_wristcam") for robot in robots):
                raise InputError(f"{self.task} is not a task for one Panda, so it cannot be given DROID's.")
        self.embodiment = DROID.embodiment

    def start(self, scene_seeds: Sequence[int], variation: str) -> Scenes:
        return _DroidScenes(super().start(scene_seeds, variation), self.instructions * len(scene_seeds))

    def _make(self, control: str | None = None, **options: Any) -> Any:
        """Build an environment of the task. It is under joint control, whatever `control` asks for."""
        name, robot = _register(self.task)
        env = self._make_with_options(
            name,
            robot_uids=robot,
            control_mode="pd_joint_pos",
            sim_config={"sim_freq": _PHYSICS_RATE, "control_freq": int(DROID.fps)},
            max_episode_steps=self.options.steps or _STEP_LIMIT,
            **options,
        )
        environment.show_markers(env)
        return env

    def options_for(self, recorded: Embodiment) -> Mapping[str, Any]:
        return {}

    def replay(self, takes: Sequence[Take], folder: Path, name: str) -> int:
        converted = [replace(take, actions=DROID_ACTION.inverse(take.actions)) for take in takes]
        return super().replay(converted, folder, name)

    def _action_converter(self, env: Any) -> ActionConverter:
        """Convert moves to joint positions by inverse kinematics. The hand keeps its first orientation."""
        import sapien

        agent = env.unwrapped.agent
        kinematics = agent.robot.create_pinocchio_model()
        world_to_base = agent.robot.pose.sp.inv()
        orientation = agent.tcp.pose.sp.q
        hand_index = agent.robot.links.index(agent.tcp)

        def convert(action: np.ndarray) -> np.ndarray:
            move = action[:3]
            gripper = action[3]
            target = sapien.Pose(agent.tcp.pose.sp.p + _METRES_PER_ACTION * move, orientation)
            current = agent.robot.get_qpos()[0].numpy()
            solution, converged, _ = kinematics.compute_inverse_kinematics(
                hand_index,
                world_to_base * target,
                initial_qpos=current,
                active_qmask=[1] * _ARM_JOINTS + [0] * _FINGER_JOINTS,
                max_iterations=100,
            )
            joints = solution if converged else current
            return np.append(joints[:_ARM_JOINTS], gripper).astype(np.float32)

        return convert


@dataclass(frozen=True)
class _DroidScenes:
    """These scenes convert the gripper's state and action between ManiSkill's convention and DROID's."""

    scenes: Scenes
    instructions: Sequence[str]

    def observe(self, episodes: Sequence[int]) -> list[Observation]:
        return [
            replace(observation, state=DROID_STATE(observation.state[:_STATE_DIM]))
            for observation in self.scenes.observe(episodes)
        ]

    def step(self, episodes: Sequence[int], actions: np.ndarray) -> list[Status]:
        return self.scenes.step(episodes, DROID_ACTION.inverse(actions))

    def subtasks(self, episodes: Sequence[int]) -> list[str]:
        return cast(TellsSubtasks, self.scenes).subtasks(episodes)


@cache
def _register(task: str) -> tuple[str, str]:
    """Register a copy of the task with DROID's cameras. Return its name, and the Panda that it supports."""
    spec = environment.registered_tasks()[task]
    from mani_skill.sensors.camera import CameraConfig
    from mani_skill.utils.registration import register_env
    from mani_skill.utils.sapien_utils import look_at

    def cameras(base_env: Any) -> list[Any]:
        mounts = [base_env.agent.robot.links_map[_HAND_LINK], None, None]
        return [
            CameraConfig(camera.name, look_at(*view), _WIDTH, _HEIGHT, _FIELD_OF_VIEW, mount=mount)
            for camera, view, mount in zip(DROID.cameras, _VIEWS, mounts, strict=True)
        ]

    name = DROID_PREFIX + task
    register = register_env(
        name, _STEP_LIMIT, asset_download_ids=spec.asset_download_ids, **spec.default_kwargs
    )
    register(type(name, (spec.cls,), {"_default_sensor_configs": property(cameras)}))
    robot = "panda" if "panda" in spec.cls.SUPPORTED_ROBOTS else "panda_wristcam"
    return name, robot
