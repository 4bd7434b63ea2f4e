"""This bridge runs one RoboTwin task for Embodia, in RoboTwin's checkout and with RoboTwin's Python.

It imports nothing of Embodia's, and keeps to Python 3.10. `simulators/external/server.py` loads it.
"""

import copy
import importlib
import importlib.metadata
import multiprocessing
import random
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Message = dict[str, Any]

_PACKAGES = ("sapien", "mplib", "nvidia_curobo", "torch", "numpy")  # results record their versions
_INSTRUCTIONS_TO_DRAW = 100  # RoboTwin draws this many to choose from
_SCENES_PER_CACHE = 5  # RoboTwin clears SAPIEN's cache of meshes this often
_SIGNS_OF_A_FAULT = ("CUDA", "vk::", "rendering device", "physical device")


def create(send: Callable[[Message], None], task: str) -> "Bridge":
    """Make RoboTwin's modules importable, and return the object that answers Embodia's calls."""
    multiprocessing.set_start_method("spawn")  # two unlike arms plan in child processes, which use CUDA
    sys.path[:0] = [str(Path.cwd()), str(Path.cwd() / "description/utils")]
    return Bridge(send, task)


class Bridge:
    """A bridge holds one scene of a task at a time. `settings` are always what `setup_demo` takes."""

    def __init__(self, send: Callable[[Message], None], task: str) -> None:
        self._send = send
        self._task = task
        self._env: Any = None
        self._scenes_built = 0

    def describe(self) -> Message:
        """Return the versions of the packages, the name of the motion planner, and the rendering devices."""
        importlib.import_module(f"envs.{self._task}")
        import sapien

        installed = {
            package.name.replace("-", "_"): package.version
            for package in importlib.metadata.distributions()
            if package.name
        }
        planner = getattr(sys.modules["envs.robot.robot"], "CuroboPlanner", None)
        return {
            "versions": {name: installed[name] for name in _PACKAGES if name in installed},
            "planner": getattr(planner, "__name__", "unknown"),
            "devices": sapien.render.get_device_summary(),
        }

    def try_expert(self, seed: int, settings: dict[str, Any]) -> Message:
        """Let the expert try a scene, and return the fields of a `Verdict`.

        As in RoboTwin's own scripts, most errors only mean that the expert failed.
        """
        try:
            self._build_scene(seed, settings)
            attributes_before = set(vars(self._env))
            placeholders = self._env.play_once()["info"]
            solved = bool(self._env.plan_success and self._env.check_success())
        except Exception as error:
            if _is_a_fault(error):
                raise
            return {"solved": False, "cause": f"{type(error).__name__}: {error}"}
        if not solved:
            return {"solved": False, "cause": "the expert's plan failed, or did not solve the task"}
        notes = self._expert_notes(attributes_before)
        return {"solved": True, "notes": notes, **self._instructions(seed, placeholders)}

    def _expert_notes(self, attributes_before: set[str]) -> dict[str, Any]:
        """Return the simple attributes that the expert added to the task object.

        Some tasks' tests of success read them, such as the arm that the expert chose.
        """
        notes = {
            name: _json_value(value)
            for name, value in vars(self._env).items()
            if name not in attributes_before
        }
        return {name: value for name, value in notes.items() if value is not None}

    def _instructions(self, seed: int, placeholders: dict[str, Any]) -> dict[str, list[str]]:
        """Fill in the task's templates, of which the "seen" are for training and the "unseen" for tests."""
        from generate_episode_instructions import generate_episode_descriptions

        random.seed(seed)  # RoboTwin leaves it unseeded
        texts = {name: str(value) for name, value in placeholders.items()}
        episodes = generate_episode_descriptions(self._task, [texts], _INSTRUCTIONS_TO_DRAW)
        if not episodes:
            return {"seen": [], "unseen": []}
        return {"seen": episodes[0]["seen"], "unseen": episodes[0]["unseen"]}

    def record_expert(self, seed: int, settings: dict[str, Any]) -> Message:
        """Repeat the motions that `try_expert` just planned, and stream each frame that RoboTwin saves."""
        paths = {name: getattr(self._env, name) for name in ("left_joint_path", "right_joint_path")}
        self._build_scene(seed, {**settings, "need_plan": False, **paths})
        self._env._take_picture = lambda *_: self._send(self.observe())
        self._env.play_once()
        return {"solved": bool(self._env.check_success())}

    def start(self, seed: int, settings: dict[str, Any], notes: dict[str, Any], instruction: str) -> Message:
        """Start an episode for a policy. `notes` are those that `try_expert` returned for this scene."""
        self._build_scene(seed, settings)
        vars(self._env).update(notes)
        self._env.set_instruction(instruction=instruction)
        return {}

    def observe(self) -> Message:
        """Return the joints' last targets as a list, and each camera's picture, uint8 [height, width, 3]."""
        observation = self._env.get_obs()
        pictures = {name: camera["rgb"] for name, camera in observation["observation"].items()}
        return {"state": observation["joint_action"]["vector"].tolist(), "pictures": pictures}

    def step(self, action: list[float]) -> Message:
        """Move to the joint positions in `action`, and return the fields of a `Status`."""
        env = self._env
        env.take_action(np.array(action), action_type="qpos")
        success = bool(env.eval_success)
        # A success ends the episode by itself, so one at the very last step is not a truncation.
        truncated = not success and bool(env.take_action_cnt >= env.step_lim)
        return {"success": success, "over": success or truncated, "truncated": truncated}

    def _build_scene(self, seed: int, settings: dict[str, Any]) -> None:
        """Build a scene in a new task object, so that it has no trace of the last.

        Only the robot is kept, because its planner is slow to build.
        """
        robot = None
        if self._env is not None:
            self._env.close_env(clear_cache=self._scenes_built % _SCENES_PER_CACHE == 0)
            robot = getattr(self._env, "robot", None)
        task_class = getattr(importlib.import_module(f"envs.{self._task}"), self._task)
        self._env = task_class()
        self._scenes_built += 1
        if robot is not None:
            self._env.robot = robot
        self._env.setup_demo(now_ep_num=0, seed=seed, is_test=True, **copy.deepcopy(settings))


def _is_a_fault(error: Exception) -> bool:
    """Return whether the machine or the installation is to blame, rather than the scene."""
    if isinstance(error, OSError | ImportError | MemoryError):
        return True
    return any(sign in str(error) for sign in _SIGNS_OF_A_FAULT)


def _json_value(value: Any) -> Any:
    """Return a number, a text or RoboTwin's name for an arm as a JSON value, and None for anything else."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, str | int | float):
        return value
    return str(value) if type(value).__name__ == "ArmTag" else None
