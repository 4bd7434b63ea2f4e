"""Runs one RoboTwin task for Embodia, in RoboTwin's checkout and with RoboTwin's Python.

It imports nothing of Embodia's, and keeps to Python 3.10. A request is JSON; a reply is JSON followed by the
bytes of each picture that it lists.
"""

import copy
import importlib
import importlib.metadata
import json
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

_PACKAGES = ("sapien", "mplib", "nvidia_curobo", "torch", "numpy")
_WORDINGS = 100  # how many RoboTwin draws to choose from
_SCENES_PER_CACHE = 5  # RoboTwin clears SAPIEN's cache of meshes this often


class Bridge:
    def __init__(self, task: str, connection: Connection) -> None:
        self.task, self.connection = task, connection
        self.env: Any = None
        self.scenes_built = 0

    def send(self, message: dict[str, Any], pictures: dict[str, np.ndarray] | None = None) -> None:
        shapes = {name: picture.shape for name, picture in (pictures or {}).items()}
        self.connection.send_bytes(json.dumps({**message, "pictures": shapes}).encode())
        for picture in (pictures or {}).values():
            self.connection.send_bytes(picture.tobytes())

    def about(self) -> dict[str, Any]:
        importlib.import_module(f"envs.{self.task}")
        import sapien

        installed = {
            d.name.replace("-", "_"): d.version for d in importlib.metadata.distributions() if d.name
        }
        planner = getattr(sys.modules["envs.robot.robot"], "CuroboPlanner", None)
        return {
            "versions": {name: installed[name] for name in _PACKAGES if name in installed},
            "planner": getattr(planner, "__name__", "unknown"),
            "devices": sapien.render.get_device_summary(),
        }

    def check(self, seed: int, settings: dict[str, Any]) -> dict[str, Any]:
        """Lets the expert try a scene. As in RoboTwin's own scripts, most errors only mean that it failed."""
        try:
            self._build(seed, settings)
            before = set(vars(self.env))
            placeholders = self.env.play_once()["info"]
            solved = bool(self.env.plan_success and self.env.check_success())
        except Exception as error:
            if _is_a_fault(error):
                raise
            return {"solved": False, "cause": f"{type(error).__name__}: {error}"}
        if not solved:
            return {"solved": False, "cause": "the expert's plan failed, or did not solve the task"}
        # Some tasks' tests of success read what their expert noted, such as the arm that it chose.
        notes = {name: _plain(value) for name, value in vars(self.env).items() if name not in before}
        notes = {name: value for name, value in notes.items() if value is not None}
        return {"solved": True, "notes": notes, **self._wordings(seed, placeholders)}

    def _wordings(self, seed: int, placeholders: dict[str, Any]) -> dict[str, list[str]]:
        from generate_episode_instructions import generate_episode_descriptions

        random.seed(seed)  # RoboTwin leaves it unseeded
        texts = {name: str(value) for name, value in placeholders.items()}
        found = generate_episode_descriptions(self.task, [texts], _WORDINGS)
        return {kind: found[0][kind] if found else [] for kind in ("seen", "unseen")}

    def film(self, seed: int, settings: dict[str, Any]) -> dict[str, Any]:
        """Repeats the motions that `check` has just planned, and sends each frame that RoboTwin saves."""
        paths = {name: getattr(self.env, name) for name in ("left_joint_path", "right_joint_path")}
        self._build(seed, {**settings, "need_plan": False, **paths})
        self.env._take_picture = lambda *_: self._send_observation({"more": True})
        self.env.play_once()
        return {"solved": bool(self.env.check_success())}

    def start(self, seed: int, settings: dict[str, Any], notes: dict[str, Any], text: str) -> dict[str, Any]:
        self._build(seed, settings)
        vars(self.env).update(notes)
        self.env.set_instruction(instruction=text)
        return {}

    def observe(self) -> None:
        self._send_observation({})

    def step(self, action: list[float]) -> dict[str, Any]:
        env = self.env
        env.take_action(np.array(action), action_type="qpos")
        success = bool(env.eval_success)
        return {"success": success, "over": success or env.take_action_cnt >= env.step_lim}

    def _send_observation(self, message: dict[str, Any]) -> None:
        seen = self.env.get_obs()
        pictures = {name: camera["rgb"] for name, camera in seen["observation"].items()}
        self.send({**message, "state": seen["joint_action"]["vector"].tolist()}, pictures)

    def _build(self, seed: int, settings: dict[str, Any]) -> None:
        """In a new task object, so that no scene sees the last. The robot stays: its planner is costly."""
        robot = None
        if self.env is not None:
            self.env.close_env(clear_cache=self.scenes_built % _SCENES_PER_CACHE == 0)
            robot = getattr(self.env, "robot", None)
        self.env = getattr(importlib.import_module(f"envs.{self.task}"), self.task)()
        self.scenes_built += 1
        if robot is not None:
            self.env.robot = robot
        self.env.setup_demo(now_ep_num=0, seed=seed, is_test=True, **copy.deepcopy(settings))


def _is_a_fault(error: Exception) -> bool:
    """Whether the machine or the installation is to blame, rather than the scene."""
    if isinstance(error, OSError | ImportError | MemoryError):
        return True
    return any(sign in str(error) for sign in ("CUDA", "vk::", "rendering device", "physical device"))


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, str | int | float):
        return value
    return str(value) if type(value).__name__ == "ArmTag" else None


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os.killpg(0, signal.SIGKILL)


def main(task: str, descriptor: str, parent: str) -> None:
    threading.Thread(target=_end_with, args=(int(parent),), daemon=True).start()
    multiprocessing.set_start_method("spawn")  # two unlike arms plan in child processes, which use CUDA
    sys.path[:1] = [str(Path.cwd()), str(Path.cwd() / "description/utils")]
    bridge = Bridge(task, Connection(int(descriptor)))
    try:
        while True:
            request = json.loads(bridge.connection.recv_bytes())
            try:
                if (reply := getattr(bridge, request.pop("call"))(**request)) is not None:
                    bridge.send(reply)
            except Exception as error:
                missing = isinstance(error, FileNotFoundError | ImportError)
                bridge.send({"error": traceback.format_exc(), "missing": missing})
    except (EOFError, ConnectionError):
        os.killpg(0, signal.SIGKILL)  # SAPIEN can hang on the way out


if __name__ == "__main__":
    main(*sys.argv[1:])
