"""A ManiSkill arm that a person drives, and the views that they steer by."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from embodia.errors import InputError
from embodia.simulators.maniskill import scene
from embodia.simulators.maniskill.recorder import Recorder

_PIXELS = 512
# Of an environment. The plain shader is the cameras' own, and much faster than the viewer's without a GPU.
VIEWING = {
    "human_render_camera_configs": {"width": _PIXELS, "height": _PIXELS, "fov": 0.8, "shader_pack": "minimal"}
}
# Eye and target. One view alone does not tell how far, or how high, the hand is.
_VIEWS = {
    "Facing the robot": ((0.75, 0, 0.55), (0.05, 0, 0.07)),
    "From the left": ((0.05, -0.85, 0.25), (0.05, 0, 0.13)),
}
_FASTEST = 0.4  # of an action, which is about 1.5 cm a step


def check(env: Any, task: str, control_mode: str) -> None:
    first, *others = scene.agents(env)
    if others or not first.uid.startswith("panda") or control_mode not in first.supported_control_modes:
        raise InputError(f"The keyboard drives one Panda, and {task} has another robot. Choose another task.")
    if "success" not in env.unwrapped.get_info():
        raise InputError(f"{task} defines no success, so no episode could be kept. Choose another task.")


class Arm:
    def __init__(
        self, env: Any, recorder: Recorder, steer: Callable[[np.ndarray], np.ndarray], instruction: str
    ) -> None:
        from mani_skill.utils.gym_utils import find_max_episode_steps_value

        self.instruction, self.step_limit = instruction, find_max_episode_steps_value(env)
        self._env, self._recorder, self._steer = env, recorder, steer

    def step(self, move: np.ndarray, grip: bool) -> bool:
        right, nearer, up = _FASTEST * move
        action = self._steer(np.array([nearer, right, up, -1 if grip else 1], np.float32))
        return self._recorder.step(action[: self._env.action_space.shape[-1]]).success  # a stick has no grip

    def views(self) -> Mapping[str, np.ndarray]:
        from mani_skill.utils.sapien_utils import look_at

        name, camera = next(iter(self._env.unwrapped.scene.human_render_cameras.items()))
        pictures = {}
        for title, view in _VIEWS.items():
            camera.camera.set_local_pose(look_at(*view).sp)
            pictures[title] = self._env.unwrapped.render_rgb_array(name)[0].cpu().numpy().copy()
        return pictures

    def cameras(self) -> Mapping[str, np.ndarray]:
        return {
            name: seen["rgb"][0].cpu().numpy()
            for name, seen in self._recorder.observation["sensor_data"].items()
        }

    def save(self) -> None:
        self._recorder.end(keep=True)
