"""Builds a ManiSkill environment, and reads from it only what a real robot could sense."""

import gc
import io
import logging
import os
import re
import sys
import warnings
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from embodia.embodiment import Observation
from embodia.errors import InputError
from embodia.simulators import vulkan
from embodia.simulators.maniskill import physx

_renderers: dict[str, Any] = {}  # a renderer takes long to start, and would end with its last environment


@cache
def registered_tasks() -> dict[str, Any]:
    """It also imports ManiSkill, which must wait until a driver is chosen."""
    vulkan.select()
    os.environ.setdefault("GIT_PYTHON_REFRESH", "quiet")  # its recorder imports GitPython, git or no git
    with warnings.catch_warnings(action="ignore"):
        import mani_skill.envs  # noqa: F401 (it registers the tasks)
        from mani_skill.utils.registration import REGISTERED_ENVS

    logging.getLogger("mani_skill ").setLevel(logging.ERROR)  # the space is in ManiSkill's name for it
    gc.freeze()  # every rebuild collects garbage, and the modules' objects would be most of its time
    return REGISTERED_ENVS


@cache
def has_gpu() -> bool:
    """One that SAPIEN simulates and renders on."""
    registered_tasks()
    import sapien

    from embodia.platform import devices

    try:
        return (kind := devices.current().type) != "cpu" and sapien.Device(kind).can_render()
    except RuntimeError:  # Vulkan does not see it
        return False


def make(task: str, *, scenes_on_gpu: int = 0, obs_mode: str = "none", **options: Any) -> Any:
    """With physics on the CPU, an environment holds one scene."""
    rewards = registered_tasks()[task].cls.SUPPORTED_REWARD_MODES
    import gymnasium
    import sapien

    if scenes_on_gpu:
        physx.fetch_gpu_library(sapien.physx.version())
    keyboard, sys.stdin = sys.stdin, io.StringIO()  # ManiSkill would ask whether to download, and wait
    try:
        with redirect_stdout(io.StringIO()):
            env: Any = gymnasium.make(
                task,
                num_envs=scenes_on_gpu or 1,
                obs_mode=obs_mode,
                reward_mode="none" if "none" in rewards else rewards[0],
                sim_backend="gpu" if scenes_on_gpu else "cpu",
                render_backend="gpu" if has_gpu() else "cpu",
                **options,
            )
    except (EOFError, FileNotFoundError) as error:
        raise InputError(
            f"{task} needs assets that are not here. Run: python -m mani_skill.utils.download_asset {task}"
        ) from error
    except NotImplementedError as error:
        raise InputError(
            f"{task} cannot be built as evaluation needs it ({error}). Choose another."
        ) from error
    finally:
        sys.stdin = keyboard
    if (device := env.unwrapped._render_device).name not in _renderers:
        _renderers[device.name] = sapien.render.RenderSystem(device)
    return env


def driver() -> str:
    """The devices that can render, and the version of NVIDIA's driver if it is loaded."""
    import sapien

    names = re.findall(r"GPU: (.*)\s+Supported: 1", sapien.render.get_device_summary())
    versions = [file.read_text().strip() for file in Path("/sys/module").glob("nvidia/version")]
    return ", ".join(dict.fromkeys(names + versions))


def show_markers(env: Any) -> None:
    """From its next rebuild on. ManiSkill hides a goal from the cameras and gives it as numbers instead."""
    scene = env.unwrapped
    finish = scene._after_reconfigure

    def finish_and_show(options: dict[str, Any]) -> None:
        finish(options)
        scene._hidden_objects.clear()

    scene._after_reconfigure = finish_and_show


def agents(env: Any) -> list[Any]:
    agent = env.unwrapped.agent
    return list(getattr(agent, "agents", [agent]))


def observe(env: Any) -> list[Observation]:
    """Of each of its scenes, with the pixels of the `rgb` mode. Rendering is most of a step's cost."""
    scene = env.unwrapped
    for hidden in scene._hidden_objects:
        hidden.hide_visual()
    scene.scene.update_render(update_sensors=True, update_human_render_cameras=False)
    scene.capture_sensor_data()
    found = {
        name: sensor.get_obs(rgb=True, depth=False, position=False, segmentation=False)["rgb"]
        for name, sensor in scene.scene.sensors.items()
    }
    if has_gpu():
        from embodia.platform import devices

        devices.synchronize(devices.current())  # the renderer writes on a stream of its own
    pictures = {name: batch.cpu().numpy() for name, batch in found.items()}
    joints = np.concatenate([agent.robot.get_qpos().cpu().numpy() for agent in agents(env)], axis=1)
    return [
        Observation({name: batch[i].copy() for name, batch in pictures.items()}, state)
        for i, state in enumerate(joints)
    ]


def step(env: Any, actions: np.ndarray) -> tuple[list[bool], list[bool]]:
    """For each of its scenes: whether it is solved, and whether its time is up."""
    command: Any = actions
    if len(several := agents(env)) > 1:
        ends = np.cumsum([agent.single_action_space.shape[0] for agent in several])
        command = dict(zip(env.unwrapped.agent.agents_dict, np.split(actions, ends[:-1], 1), strict=True))
    _, _, _, truncated, info = env.step(command)
    return info["success"].bool().tolist(), truncated.tolist()
