"""This module lets a person drive a ManiSkill arm, and renders the views that they steer by."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from embodia.errors import InputError
from embodia.simulators.maniskill import environment
from embodia.simulators.maniskill.experts import CLOSED, EXPERT_CONTROL, OPEN, ActionConverter
from embodia.simulators.maniskill.recorder import Recorder

_PIXELS = 512
# The minimal shader is the one that the sensors use. Without a GPU, it is much faster than the viewer's.
VIEW_CAMERA = {"width": _PIXELS, "height": _PIXELS, "fov": 0.8, "shader_pack": "minimal"}
# The camera's position and target, in metres. One view alone does not tell how far, or how high, the hand is.
_VIEWS = {
    "Facing the robot": ((0.75, 0, 0.55), (0.05, 0, 0.07)),
    "From the left": ((0.05, -0.85, 0.25), (0.05, 0, 0.13)),
}
_LARGEST_ACTION = 0.4  # this moves the hand about 1.5 cm a step


def check_drivable(env: Any, task: str) -> None:
    """Raise `InputError` unless the task has a single Panda that a person can drive, and defines success."""
    robot, *others = environment.agents(env)
    if others or not robot.uid.startswith("panda") or EXPERT_CONTROL not in robot.supported_control_modes:
        raise InputError(f"The keyboard drives one Panda, and {task} has another robot. Choose another task.")
    if "success" not in env.unwrapped.get_info():
        raise InputError(f"{task} defines no success, so no episode could be kept. Choose another task.")


class ManiSkillArm:
    """This `Arm` turns a person's moves into an expert's kind of actions, and records each step."""

    def __init__(self, env: Any, recorder: Recorder, convert: ActionConverter, instruction: str) -> None:
        from mani_skill.utils.gym_utils import find_max_episode_steps_value

        self.instruction = instruction
        self.step_limit = find_max_episode_steps_value(env)
        self._env = env
        self._recorder = recorder
        self._convert = convert

    def step(self, move: np.ndarray, grip: bool) -> bool:
        right, nearer, up = _LARGEST_ACTION * move
        action = self._convert(np.array([nearer, right, up, CLOSED if grip else OPEN], np.float32))
        action_dim = self._env.action_space.shape[-1]  # a Panda with a stick takes no gripper value
        return self._recorder.step(action[:action_dim]).success

    def views(self) -> Mapping[str, np.ndarray]:
        from mani_skill.utils.sapien_utils import look_at

        base_env = self._env.unwrapped
        name, camera = next(iter(base_env.scene.human_render_cameras.items()))
        pictures = {}
        for title, view in _VIEWS.items():
            camera.camera.set_local_pose(look_at(*view).sp)
            pictures[title] = base_env.render_rgb_array(name)[0].cpu().numpy().copy()
        return pictures

    def cameras(self) -> Mapping[str, np.ndarray]:
        sensors = self._recorder.observation["sensor_data"]
        return {name: data["rgb"][0].cpu().numpy() for name, data in sensors.items()}

    def save(self) -> None:
        self._recorder.end_episode(keep=True)
