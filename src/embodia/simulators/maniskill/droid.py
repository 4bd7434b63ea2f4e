"""ManiSkill's tasks with DROID's embodiment: absolute joint positions at 15 Hz, and three cameras."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from embodia import simulators
from embodia.datasets.readers.maniskill import DROID, DROID_ACTION, DROID_PREFIX, DROID_STATE
from embodia.embodiment import Embodiment, Observation
from embodia.errors import InputError
from embodia.simulators import Status, Take
from embodia.simulators.maniskill import scene
from embodia.simulators.maniskill.experts import EXPERTS
from embodia.simulators.maniskill.simulator import ManiSkill

_PHYSICS_RATE = 120
_STEPS = 225  # 15 s: DROID's operators are far slower than ManiSkill's limits allow
_HEIGHT, _WIDTH, _FIELD_OF_VIEW = 180, 320, 1.0
_HAND = "panda_hand"
# Eye, target and up: in the hand's frame, then to the robot's left and right.
_VIEWS = (
    ((0.08, 0, 0.0), (0, 0, 0.2), (1, 0, 0)),
    ((-0.15, 0.5, 0.35), (0, 0, 0.1), (0, 0, 1)),
    ((-0.15, -0.5, 0.35), (0, 0, 0.1), (0, 0, 1)),
)
_METRES_PER_ACTION = 0.06  # an expert's, which makes it slower here than under end-effector control


class ManiSkillDroid(ManiSkill):
    def __init__(self, task: str, options: Mapping[str, Any]) -> None:
        super().__init__(task, options)
        if self.options.control_mode or self.options.as_registered:
            raise InputError("maniskill-droid has DROID's control and cameras. For others, use maniskill.")
        if self.task not in EXPERTS:
            robots = scene.registered_tasks()[self.task].cls.SUPPORTED_ROBOTS or ()
            if not any(robot in ("panda", "panda_wristcam") for robot in robots):
                raise InputError(f"{self.task} is not a task for one Panda, so it cannot be given DROID's.")
        self.embodiment = DROID.embodiment

    def start(self, scene_seeds: Sequence[int], variation: str) -> simulators.Scenes:
        return _Converted(super().start(scene_seeds, variation), self.instructions * len(scene_seeds))

    def _make(self, control: str | None = None, **options: Any) -> Any:
        name, robot = _register(self.task)
        env = scene.make(
            name,
            robot_uids=robot,
            control_mode="pd_joint_pos",
            sim_config={"sim_freq": _PHYSICS_RATE, "control_freq": int(DROID.fps)},
            max_episode_steps=self.options.steps or _STEPS,
            **options,
        )
        scene.show_markers(env)
        return env

    def options_for(self, recorded: Embodiment) -> Mapping[str, Any]:
        return {}

    def replay(self, takes: Sequence[Take], folder: Path, name: str) -> int:
        converted = [replace(take, actions=DROID_ACTION.inverse(take.actions)) for take in takes]
        return super().replay(converted, folder, name)

    def _steering(self, env: Any) -> Callable[[np.ndarray], np.ndarray]:
        """Through inverse kinematics. The hand keeps its first orientation."""
        import sapien

        agent = env.unwrapped.agent
        kinematics, to_base = agent.robot.create_pinocchio_model(), agent.robot.pose.sp.inv()
        orientation, hand = agent.tcp.pose.sp.q, agent.robot.links.index(agent.tcp)

        def steer(action: np.ndarray) -> np.ndarray:
            target = sapien.Pose(agent.tcp.pose.sp.p + _METRES_PER_ACTION * action[:3], orientation)
            now = agent.robot.get_qpos()[0].numpy()
            joints, found, _ = kinematics.compute_inverse_kinematics(
                hand, to_base * target, initial_qpos=now, active_qmask=[1] * 7 + [0] * 2, max_iterations=100
            )
            return np.append((joints if found else now)[:7], action[3]).astype(np.float32)

        return steer


@dataclass(frozen=True)
class _Converted:
    """Scenes that speak of the gripper as DROID does."""

    scenes: simulators.Scenes
    instructions: Sequence[str]

    def observe(self, episodes: Sequence[int]) -> list[Observation]:
        return [replace(seen, state=DROID_STATE(seen.state[:8])) for seen in self.scenes.observe(episodes)]

    def step(self, episodes: Sequence[int], actions: np.ndarray) -> list[Status]:
        return self.scenes.step(episodes, DROID_ACTION.inverse(actions))


@cache
def _register(task: str) -> tuple[str, str]:
    """The name of the task with DROID's cameras in place of its own, and the Panda that it knows."""
    spec = scene.registered_tasks()[task]
    from mani_skill.sensors.camera import CameraConfig
    from mani_skill.utils.registration import register_env
    from mani_skill.utils.sapien_utils import look_at

    def cameras(env: Any) -> list[Any]:
        mounts = [env.agent.robot.links_map[_HAND], None, None]
        return [
            CameraConfig(camera.name, look_at(*view), _WIDTH, _HEIGHT, _FIELD_OF_VIEW, mount=mount)
            for camera, view, mount in zip(DROID.cameras, _VIEWS, mounts, strict=True)
        ]

    name = DROID_PREFIX + task
    register = register_env(name, _STEPS, asset_download_ids=spec.asset_download_ids, **spec.default_kwargs)
    register(type(name, (spec.cls,), {"_default_sensor_configs": property(cameras)}))
    return name, "panda" if "panda" in spec.cls.SUPPORTED_ROBOTS else "panda_wristcam"
