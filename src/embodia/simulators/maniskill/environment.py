"""This module builds ManiSkill's environments, and reads from them only what a real robot could sense.

Throughout this package, `env` is an environment in Gymnasium's wrappers, and `base_env` is `env.unwrapped`.
An environment holds one scene if its physics runs on the CPU, and may hold many on a GPU.
"""

import atexit
import gc
import io
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from embodia.embodiment import Observation
from embodia.errors import InputError
from embodia.simulators import Status, vulkan
from embodia.simulators.maniskill import meshes, physx, shortcuts

_GRASP_FLAGS = {"is_grasped", "is_obj_grasped"}  # in the `info` of the tasks whose observations have one
# A renderer takes long to start, and would end with its last environment. This keeps one for each device.
_renderers: dict[str, Any] = {}


@cache
def registered_tasks() -> dict[str, Any]:
    """Choose a Vulkan driver, import ManiSkill, and return the specs of its tasks by name.

    Call this before any other import of ManiSkill or SAPIEN, which must wait until a driver is chosen.
    """
    vulkan.select()
    os.environ.setdefault("GIT_PYTHON_REFRESH", "quiet")  # its recorder imports GitPython, git or no git
    # ManiSkill does not use this parser, which would import MuJoCo and so load the OpenGL in MUJOCO_GL.
    # OSMesa's LLVM would then crash the process when a policy imports Triton.
    sys.modules.setdefault("pytorch_kinematics.mjcf", None)  # type: ignore[arg-type]
    with warnings.catch_warnings(action="ignore"):
        import mani_skill.envs  # noqa: F401 (it registers the tasks)
        from mani_skill.utils.registration import REGISTERED_ENVS

        import embodia.simulators.maniskill.buttons  # noqa: F401 (it registers ours)

    logging.getLogger("mani_skill ").setLevel(logging.ERROR)  # the space is in ManiSkill's name for it
    shortcuts.multiply_lone_quaternions_in_numpy()
    shortcuts.remember_the_hands_pose()
    gc.freeze()  # every rebuild collects garbage, and the modules' objects would be most of its time
    atexit.register(gc.unfreeze)  # or Triton lists its frozen objects as leaks when the process ends
    return REGISTERED_ENVS


@cache
def has_gpu() -> bool:
    """Return whether there is a GPU that SAPIEN can simulate and render on."""
    registered_tasks()
    import sapien

    from embodia.platform import devices

    try:
        device_type = devices.current().type
        return device_type != "cpu" and sapien.Device(device_type).can_render()
    except RuntimeError:  # Vulkan does not see it
        return False


def make(
    task: str,
    *,
    scenes_on_gpu: int = 0,
    obs_mode: str = "none",
    reward_mode: str | None = None,
    **options: Any,
) -> Any:
    """Build an environment with `scenes_on_gpu` scenes on a GPU or, by default, with one on the CPU."""
    reward_modes = registered_tasks()[task].cls.SUPPORTED_REWARD_MODES
    if reward_mode and reward_mode not in reward_modes:
        raise InputError(f"{task} has no reward_mode {reward_mode}. It has: {', '.join(reward_modes)}.")
    import gymnasium
    import sapien

    if scenes_on_gpu:
        physx.fetch_gpu_library(sapien.physx.version())
    try:
        with _without_terminal():
            env: Any = gymnasium.make(
                task,
                num_envs=scenes_on_gpu or 1,
                obs_mode=obs_mode,
                reward_mode=reward_mode or ("none" if "none" in reward_modes else reward_modes[0]),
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
    _forget_last_grasp(env.unwrapped)
    device = env.unwrapped._render_device
    if device.name not in _renderers:
        _renderers[device.name] = sapien.render.RenderSystem(device)
    return env


def _forget_last_grasp(base_env: Any) -> None:
    """Make `is_grasped` false before an episode's first step, as it is in a scene that was just built.

    ManiSkill reads it from the contacts, which a reset without a rebuild leaves as the last episode had them.
    """
    get_info = base_env.get_info

    def get_info_of_this_episode() -> dict[str, Any]:
        info = get_info()
        for name in info.keys() & _GRASP_FLAGS:
            info[name] = info[name] * (base_env.elapsed_steps > 0)
        return info

    base_env.get_info = get_info_of_this_episode


@contextmanager
def _without_terminal() -> Iterator[None]:
    """Hide ManiSkill's output, and make it raise `EOFError` where it would ask whether to download assets."""
    stdin = sys.stdin
    sys.stdin = io.StringIO()
    try:
        with redirect_stdout(io.StringIO()):
            yield
    finally:
        sys.stdin = stdin


def driver() -> str:
    """Name the devices that can render, and the version of NVIDIA's driver if it is loaded."""
    import sapien

    names = re.findall(r"GPU: (.*)\s+Supported: 1", sapien.render.get_device_summary())
    versions = [file.read_text().strip() for file in Path("/sys/module").glob("nvidia/version")]
    return ", ".join(dict.fromkeys(names + versions))


def show_markers(env: Any) -> None:
    """Make goal markers visible to the cameras, from the environment's next rebuild on.

    ManiSkill hides a goal from the cameras, and gives it as numbers instead: see `extra_state`.
    """
    base_env = env.unwrapped
    after_reconfigure = base_env._after_reconfigure

    def after_reconfigure_and_show(options: dict[str, Any]) -> None:
        after_reconfigure(options)
        base_env._hidden_objects.clear()

    base_env._after_reconfigure = after_reconfigure_and_show


def lighten_meshes(env: Any) -> None:
    """Draw the robots and the floor with fewer triangles, from the environment's next rebuild on."""
    base_env = env.unwrapped
    load_scene = base_env._load_scene

    def load_scene_and_lighten(options: dict[str, Any]) -> None:
        load_scene(options)
        meshes.lighten(base_env, [agent.robot for agent in agents(env)])

    base_env._load_scene = load_scene_and_lighten


def extra_state(env: Any) -> dict[str, np.ndarray]:
    """Return what ManiSkill tells a policy that has cameras, beside the joints, each [scenes, size].

    That is often the hand's pose and the goal's position. The poses of objects are not among it.
    """
    base_env = env.unwrapped
    extras = base_env._get_obs_extra(base_env.get_info())
    return {name: value.cpu().numpy().reshape(base_env.num_envs, -1) for name, value in extras.items()}


def agents(env: Any) -> list[Any]:
    """Return the environment's robots, whether it has one or several."""
    agent = env.unwrapped.agent
    return list(getattr(agent, "agents", [agent]))


def observe(env: Any, with_extra_state: bool = False) -> list[Observation]:
    """Render each of the environment's scenes, and read the joint positions of its robots.

    The pixels are those of ManiSkill's `rgb` mode. That mode renders at every step, which is most of a step's
    cost, so evaluation builds its environments without observations and calls this when it needs one.
    """
    base_env = env.unwrapped
    for hidden in base_env._hidden_objects:
        hidden.hide_visual()
    if not has_gpu():
        shortcuts.skip_reflection_table(base_env)
    base_env.scene.update_render(update_sensors=True, update_human_render_cameras=False)
    base_env.capture_sensor_data()
    rendered = {
        name: sensor.get_obs(rgb=True, depth=False, position=False, segmentation=False)["rgb"]
        for name, sensor in base_env.scene.sensors.items()
    }
    if has_gpu():
        from embodia.platform import devices

        devices.synchronize(devices.current())  # the renderer writes on a stream of its own
    batches = {name: batch.cpu().numpy() for name, batch in rendered.items()}  # [scenes, height, width, 3]
    parts = [agent.robot.get_qpos().cpu().numpy() for agent in agents(env)]
    if with_extra_state:
        parts += [values for _, values in sorted(extra_state(env).items())]
    states = np.concatenate(parts, axis=1, dtype=np.float32)
    observations = []
    for index, state in enumerate(states):
        pictures = {name: batch[index].copy() for name, batch in batches.items()}
        observations.append(Observation(pictures, state))
    return observations


def step(env: Any, actions: np.ndarray, with_rewards: bool = False) -> list[Status]:
    """Step all scenes. `actions` is [scenes, action_dim], with several robots' actions side by side."""
    command: Any = actions
    robots = agents(env)
    if len(robots) > 1:
        ends = np.cumsum([robot.single_action_space.shape[0] for robot in robots])
        robot_actions = np.split(actions, ends[:-1], axis=1)
        command = dict(zip(env.unwrapped.agent.agents_dict, robot_actions, strict=True))
    _, rewards, _, out_of_time, info = env.step(command)
    rewards = rewards.float().tolist() if with_rewards else [None] * len(actions)
    return list(map(status, info["success"].bool().tolist(), out_of_time.tolist(), rewards))


def status(success: bool, out_of_time: bool, reward: float | None = None) -> Status:
    """Return the status of a scene.

    An episode goes on after a success, and only the time limit ends it. So every end is a truncation.
    """
    return Status(success, over=out_of_time, reward=reward, truncated=out_of_time)
