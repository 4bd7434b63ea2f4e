"""This module makes a Meta-World task an environment whose seed decides its scene, with its expert.

The scenes, the camera and the ending at a success are those of LeRobot's wrapper. That one renders at every
step, which takes hundreds of times as long as the physics. This one renders only when it is asked to.
"""

import warnings
from typing import Any

import gymnasium
import metaworld
import mujoco
import numpy as np
from metaworld.policies import ENV_POLICY_MAP

from embodia.simulators import opengl
from embodia.simulators.gym.options import MetaWorldPictures

_CAMERA = "corner2"
_CAMERA_POSITION = (0.75, 0.075, 0.7)  # metres. LeRobot moves the camera here, nearer to the table
_ROBOT_VALUES = 4  # Meta-World's observation starts with the hand's position and its opening


class MetaWorld(gymnasium.Env):
    """This environment runs one task, for at most `steps` or else for the task's own limit."""

    render_mode = "rgb_array"

    def __init__(self, task: str, steps: int | None, pictures: MetaWorldPictures) -> None:
        env_class = metaworld.ALL_V3_ENVIRONMENTS[task]
        env: Any = env_class(width=pictures.observation_width, height=pictures.observation_height)
        # Meta-World would ask for one of its stored scenes. These have it draw from the seeded generator.
        env._set_task_called = True
        env.seeded_rand_vec = True
        # The expert needs the goal, and the space that observations are clipped to is cached without it.
        env._partially_observable = False
        del env.sawyer_observation_space
        env.max_path_length = steps or env.max_path_length
        env.model.camera(_CAMERA).pos = _CAMERA_POSITION
        if pictures.fast_rendering:
            env.model.vis.quality.shadowsize = 0
            env.model.vis.quality.offsamples = 0
            env.model.mat_reflectance = 0
        self.metadata = env.metadata
        self.action_space = env.action_space
        self._max_episode_steps = env.max_path_length
        self._env = env
        expert_class: Any = ENV_POLICY_MAP[task]
        self._expert = expert_class()
        self._renderer: Any = None
        self._state = np.empty(0)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._env.seed(seed)  # its `reset` ignores a seed
        self._env._freeze_rand_vec = False
        self._env.reset()
        # That drew two scenes, and until the next step it shows the first one's fixtures in the second.
        # Resetting to the drawn scene, as the benchmark does to a stored one, makes the first picture true.
        self._env._freeze_rand_vec = True
        self._state, info = self._env.reset()
        return self._observation(), info

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._state, reward, _, truncated, info = self._env.step(action)
        return self._observation(), reward, bool(info["success"]), truncated, info

    def _observation(self) -> dict[str, np.ndarray]:
        return {"agent_pos": self._state[:_ROBOT_VALUES], "environment_state": self._state}

    def expert_action(self) -> np.ndarray:
        """Return what the task's scripted expert does next, within the bounds that the task clips it to."""
        with warnings.catch_warnings(action="ignore"):  # it warns of each action beyond those bounds
            action = self._expert.get_action(self._state.copy())
        return np.clip(action, self._env.action_space.low, self._env.action_space.high)

    def render(self) -> Any:
        if self._renderer is None:
            with opengl.explaining_failure():
                self._renderer = mujoco.Renderer(self._env.model, self._env.height, self._env.width)
        self._renderer.update_scene(self._env.data, _CAMERA)
        return self._renderer.render()[::-1, ::-1]  # the camera is mounted upside down

    def close(self) -> None:
        if self._renderer is not None:
            self._renderer._gl_context.make_current()  # or else another scene's textures would be freed
            self._renderer.close()
            self._renderer = None
        self._env.close()
