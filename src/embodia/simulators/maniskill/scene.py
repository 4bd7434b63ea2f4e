"""Builds a ManiSkill environment, and reads from it only what a real robot could sense."""

import logging
import os
import warnings
from functools import cache
from typing import Any

import numpy as np

from embodia.embodiment import Observation
from embodia.simulators import vulkan

CONTROL_MODE = "pd_ee_delta_pos"
CAMERA = "base_camera"

# ManiSkill's own view leaves a cube a few pixels wide.
_EYE, _TARGET, _FIELD_OF_VIEW, _PIXELS = (0.45, 0, 0.45), (0.03, 0, 0.04), 0.9, 128


@cache
def registered_tasks() -> dict[str, Any]:
    """It also imports ManiSkill, which must wait until a driver is chosen."""
    vulkan.select()
    os.environ.setdefault("GIT_PYTHON_REFRESH", "quiet")  # its recorder imports GitPython, git or no git
    with warnings.catch_warnings(action="ignore"):
        import mani_skill.envs  # noqa: F401 (it registers the tasks)
        from mani_skill.utils.registration import REGISTERED_ENVS

    logging.getLogger("mani_skill ").setLevel(logging.ERROR)  # the space is in ManiSkill's name for it
    return REGISTERED_ENVS


def make(task: str, obs_mode: str) -> Any:
    registered_tasks()
    import gymnasium
    from mani_skill.utils.sapien_utils import look_at

    pose = look_at(_EYE, _TARGET).raw_pose[0].tolist()
    return gymnasium.make(
        task,
        num_envs=1,
        robot_uids="panda",
        obs_mode=obs_mode,
        control_mode=CONTROL_MODE,
        reward_mode="none",
        sim_backend="physx_cpu",
        render_backend="cpu",
        sensor_configs={CAMERA: {"pose": pose, "fov": _FIELD_OF_VIEW, "width": _PIXELS, "height": _PIXELS}},
    )


def picture(scene: Any) -> np.ndarray:
    """The same pixels as the `rgb` mode gives. Rendering is most of a step's cost, so it is on demand."""
    for hidden in scene._hidden_objects:  # goal markers that are meant for people
        hidden.hide_visual()
    scene.scene.update_render(update_sensors=True, update_human_render_cameras=False)
    scene.capture_sensor_data()
    found = scene.scene.sensors[CAMERA].get_obs(rgb=True, depth=False, position=False, segmentation=False)
    return found["rgb"][0].cpu().numpy().copy()


def observe(scene: Any) -> Observation:
    return Observation({CAMERA: picture(scene)}, scene.agent.robot.get_qpos()[0].cpu().numpy().copy())
