"""This module finds the user's RoboTwin installation and reads its files. Nothing here starts RoboTwin."""

import hashlib
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import yaml

from embodia.datasets.readers import robotwin as recordings
from embodia.embodiment import Embodiment
from embodia.errors import Absent, InputError, unknown_name
from embodia.simulators.external import Installation

# These environment variables name the checkout and its interpreter.
ROOT = "EMBODIA_ROBOTWIN"
PYTHON = "EMBODIA_ROBOTWIN_PYTHON"
CONFIGS = {"clean": "demo_clean", "randomised": "demo_randomized"}  # RoboTwin's task config, by variation

_CONFIG_FOLDERS = ("task_config", "env_cfg/task_config")  # later versions of RoboTwin have the second
_HASHED_FILES = ("envs/**/*.py", "description/utils/*.py", "description/task_instruction/*.json")
_HEAD_CAMERA = "head_camera"
_WRIST_CAMERAS = ("left_camera", "right_camera")


@dataclass(frozen=True)
class Checkout:
    """A checkout is a copy of RoboTwin's repository, with the Python that runs it."""

    root: Path
    configs: Path  # the folder of the task configs
    python: str

    @classmethod
    def find(cls) -> Self:
        """Return the checkout that the environment variables name, or raise `InputError`."""
        are_set = [bool(os.environ.get(name)) for name in (ROOT, PYTHON)]
        if not all(are_set):
            error = InputError if any(are_set) else Absent
            raise error(
                f"RoboTwin runs in an installation of its own. Set {ROOT} to its checkout, and {PYTHON} "
                "to the python of its environment."
            )
        root = Path(os.environ[ROOT]).expanduser().resolve()
        configs = next((root / name for name in _CONFIG_FOLDERS if (root / name).is_dir()), None)
        if configs is None or not (root / "envs").is_dir():
            raise InputError(f"{root} lacks envs/ or task_config/. Set {ROOT} to a checkout of RoboTwin 2.")
        python = shutil.which(str(Path(os.environ[PYTHON]).expanduser()))
        if python is None:
            raise InputError(f"{os.environ[PYTHON]} cannot be run. Set {PYTHON} to RoboTwin's own python.")
        # The path is not resolved, because a virtual environment's python is a link that leads out of it.
        return cls(root, configs, str(Path(python).absolute()))

    @property
    def installation(self) -> Installation:
        """The checkout in the form that an `ExternalProcess` starts."""
        advice = (
            "Finish installing it, with its assets, "
            f"and check that {PYTHON} is the python of its environment."
        )
        return Installation("RoboTwin", self.root, self.python, advice)

    def tasks(self) -> list[str]:
        """Return the names of the tasks that have both their code and their instructions."""
        instruction_files = (self.root / "description/task_instruction").glob("*.json")
        return [file.stem for file in instruction_files if (self.root / f"envs/{file.stem}.py").exists()]

    def check_task(self, task: str) -> None:
        """Raise `InputError` unless the checkout has the task."""
        tasks = self.tasks()
        if task not in tasks:
            raise unknown_name("RoboTwin task", task, tasks)

    def settings(self, task: str, variation: str) -> dict[str, Any]:
        """Return what a task's `setup_demo` takes: the task config, and what RoboTwin's scripts add to it."""
        file = self.configs / f"{CONFIGS[variation]}.yml"
        settings = _read_yaml(file)
        known_robots = _read_yaml(self.configs / "_embodiment_config.yml")
        match settings.get("embodiment"):
            case [robot]:
                arms = {"left": robot, "right": robot}
                is_one_robot = True
                distance = None
            case [left, right, distance]:
                arms = {"left": left, "right": right}
                is_one_robot = False
            case _:
                raise InputError(f"{file}: `embodiment` must be [robot], or [left arm, right arm, distance].")
        for side, name in arms.items():
            if name not in known_robots:
                raise InputError(f"{file}: {unknown_name('embodiment', str(name), known_robots)}")
            folder = known_robots[name]["file_path"]
            settings[f"{side}_robot_file"] = folder
            settings[f"{side}_embodiment_config"] = _read_yaml(self.root / folder / "config.yml")
        return settings | {
            "task_name": task,
            "task_config": CONFIGS[variation],
            "dual_arm_embodied": is_one_robot,
            "embodiment_dis": distance,
            "render_freq": 0,  # no window
            "save_freq": recordings.STEPS_PER_ROW,
            "data_type": {"rgb": True, "qpos": True},
        }

    def fingerprint(self) -> str:
        """Hash the checkout's code, look-up tables and instructions, and the names of its assets."""
        files = list(self.configs.glob("_*.yml"))
        for pattern in _HASHED_FILES:
            files.extend(self.root.glob(pattern))
        digest = hashlib.sha256()
        for file in sorted(files):
            digest.update(file.read_bytes())
        asset_names = sorted(path.name for path in self.root.glob("assets/*/*"))
        digest.update(" ".join(asset_names).encode())
        return digest.hexdigest()[:16]


def embodiment(settings: dict[str, Any]) -> Embodiment:
    """Return the embodiment of these settings. It is the one that ingest gives RoboTwin's recordings."""
    left = settings["left_embodiment_config"]
    right = settings["right_embodiment_config"]
    joints = len(left["arm_joints_name"][0])
    if joints != len(right["arm_joints_name"][1]):
        raise InputError(
            f"The arms in {settings['task_config']}.yml have different numbers of joints, which is not "
            "supported. Choose two that have the same."
        )
    camera_settings = settings["camera"]
    static_cameras = [camera["name"] for camera in left["static_camera_list"]]
    cameras = []
    if _HEAD_CAMERA in static_cameras and camera_settings.get("collect_head_camera", True):
        cameras.append(_HEAD_CAMERA)
    if camera_settings.get("collect_wrist_camera", True):
        cameras.extend(_WRIST_CAMERAS)
    cameras.extend(name for name in static_cameras if name != _HEAD_CAMERA)
    return recordings.embodiment(joints, cameras)


def robot_name(settings: dict[str, Any]) -> str:
    """Return the name of the robot, or those of the two arms without their distance."""
    return " + ".join(settings["embodiment"][:2])


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        values = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise InputError(
            f"{path} cannot be read ({error.strerror}). Finish installing RoboTwin, with its assets."
        ) from error
    except yaml.YAMLError as error:
        cause = re.sub(r"\s+", " ", str(error))
        raise InputError(f"{path} is not valid YAML ({cause}). Mend it.") from error
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold `key: value` lines. Restore it.")
    return values
