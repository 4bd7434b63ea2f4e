"""The user's RoboTwin installation, as far as its files tell. Nothing here starts it."""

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
from embodia.errors import InputError, unknown_name

ROOT, PYTHON = "EMBODIA_ROBOTWIN", "EMBODIA_ROBOTWIN_PYTHON"  # environment variables
CONFIGS = {"clean": "demo_clean", "randomised": "demo_randomized"}  # by variation

_CONFIG_FOLDERS = ("task_config", "env_cfg/task_config")  # it moved


@dataclass(frozen=True)
class Checkout:
    root: Path
    configs: Path
    python: str

    @classmethod
    def find(cls) -> Self:
        if not (os.environ.get(ROOT) and os.environ.get(PYTHON)):
            raise InputError(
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
        return cls(root, configs, str(Path(python).absolute()))  # resolved, it would leave its environment

    def check_task(self, task: str) -> None:
        described = (self.root / "description/task_instruction").glob("*.json")
        tasks = [file.stem for file in described if (self.root / f"envs/{file.stem}.py").exists()]
        if task not in tasks:
            raise unknown_name("RoboTwin task", task, tasks)

    def settings(self, task: str, variation: str) -> dict[str, Any]:
        """What `setup_demo` takes: the task config, and what RoboTwin's scripts add to it."""
        file = self.configs / f"{CONFIGS[variation]}.yml"
        settings, known = _read(file), _read(self.configs / "_embodiment_config.yml")
        robot = settings.get("embodiment")
        if not isinstance(robot, list) or len(robot) not in (1, 3):
            raise InputError(f"{file}: `embodiment` must be [robot], or [left arm, right arm, distance].")
        for side, name in zip(("left", "right"), robot * 2, strict=False):
            if name not in known:
                raise InputError(f"{file}: {unknown_name('embodiment', str(name), known)}")
            folder = known[name]["file_path"]
            settings[f"{side}_robot_file"] = folder
            settings[f"{side}_embodiment_config"] = _read(self.root / folder / "config.yml")
        return settings | {
            "task_name": task,
            "task_config": CONFIGS[variation],
            "dual_arm_embodied": len(robot) == 1,
            "embodiment_dis": robot[2] if len(robot) == 3 else None,
            "render_freq": 0,  # no window
            "save_freq": recordings.STEPS_PER_ROW,
            "data_type": {"rgb": True, "qpos": True},
        }

    def fingerprint(self) -> str:
        """Of its code, its look-up tables and its instructions, and of which assets it has."""
        digest = hashlib.sha256()
        patterns = ("envs/**/*.py", "description/utils/*.py", "description/task_instruction/*.json")
        files = [file for pattern in patterns for file in self.root.glob(pattern)]
        for file in sorted([*files, *self.configs.glob("_*.yml")]):
            digest.update(file.read_bytes())
        digest.update(" ".join(sorted(path.name for path in self.root.glob("assets/*/*"))).encode())
        return digest.hexdigest()[:16]


def embodiment(settings: dict[str, Any]) -> Embodiment:
    """The same as ingest gives RoboTwin's recordings."""
    left, right = settings["left_embodiment_config"], settings["right_embodiment_config"]
    joints = len(left["arm_joints_name"][0])
    if joints != len(right["arm_joints_name"][1]):
        raise InputError(
            f"The arms in {settings['task_config']}.yml have different numbers of joints, which is not "
            "supported. Choose two that have the same."
        )
    wanted, fixed = settings["camera"], [camera["name"] for camera in left["static_camera_list"]]
    cameras = ["head_camera"] * ("head_camera" in fixed and wanted.get("collect_head_camera", True))
    cameras += ["left_camera", "right_camera"] * wanted.get("collect_wrist_camera", True)
    return recordings.embodiment(joints, cameras + [name for name in fixed if name != "head_camera"])


def robot_name(settings: dict[str, Any]) -> str:
    return " + ".join(settings["embodiment"][:2])


def _read(path: Path) -> dict[str, Any]:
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
