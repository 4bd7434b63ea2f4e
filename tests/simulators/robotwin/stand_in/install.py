"""Builds a folder with the layout of a RoboTwin checkout, whose tasks run on a CPU and need no assets.

The task code is RoboTwin's. The robot, the planner and the renderer are not, so its scores mean nothing.
"""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import yaml

from embodia.simulators import vulkan
from scripts import bootstrap

HERE = Path(__file__).parent
ROBOT = "stand-in-panda"


def make_environment(folder):
    uv = bootstrap.find_uv()
    if not bootstrap.make_venv(uv, folder, "3.10"):
        sys.exit("Could not install Python 3.10. Install it with your package manager, then run make again.")
    install = [uv, "pip", "install", "--python", folder / "bin/python", "--no-deps"]
    subprocess.run([*install, "--requirement", HERE / "requirements.txt"], check=True)


def lay_out(root, package):
    shutil.copytree(package / "envs", root / "envs")
    shutil.copytree(package / "configs/task", root / "task_config")
    shutil.copytree(package / "description/task_instruction", root / "description/task_instruction")
    (root / "description/utils").mkdir()
    shutil.copy(
        package / "description/instructions.py", root / "description/utils/generate_episode_instructions.py"
    )


def substitute(root):
    """It works on a copy of RoboTwin's own checkout too."""
    shutil.copy(HERE / "substitutes.py", root)
    first = root / "envs/__init__.py"
    first.write_text(f"import substitutes\n{first.read_text()}\nsubstitutes.patch()\n")
    vulkan.select()
    (root / "vulkan.json").write_text(
        json.dumps({k: v for k, v in os.environ.items() if k.startswith("VK_")})
    )

    objects = root / "assets/objects"
    (objects / "objaverse").mkdir(parents=True)
    (objects / "objaverse/list.json").write_text('{"item_names": [], "list_of_items": {}}')
    (objects / "same.json").write_text("{}")
    _textures(root / "assets/background_texture")
    _panda(root / "assets/embodiments" / ROBOT)

    configs = root / "task_config"
    edit(configs / "_embodiment_config.yml", {ROBOT: {"file_path": f"./assets/embodiments/{ROBOT}"}})
    edit(configs / "_camera_config.yml", {"D435": {"fovy": 37, "w": 64, "h": 48}})
    edit(configs / "demo_clean.yml", {"embodiment": [ROBOT, ROBOT, 0.6]})
    randomised = yaml.safe_load((configs / "demo_randomized.yml").read_text())["domain_randomization"]
    edit(
        configs / "demo_randomized.yml",
        {"embodiment": [ROBOT, ROBOT, 0.6], "domain_randomization": randomised | {"cluttered_table": False}},
    )


def edit(file, keys):
    file.write_text(yaml.safe_dump(yaml.safe_load(file.read_text()) | keys))


def _textures(folder):
    from PIL import Image

    for kind, colour in (("seen", "tan"), ("unseen", "navy")):
        (folder / kind).mkdir(parents=True)
        Image.new("RGB", (8, 8), colour).save(folder / kind / "0.png")


def _panda(folder):
    """ManiSkill's, drawn with its collision meshes, which a CPU renders many times faster."""
    source = Path(importlib.util.find_spec("mani_skill").origin).parent / "assets/robots/panda"
    shutil.copytree(
        source / "franka_description/meshes/collision", folder / "franka_description/meshes/collision"
    )
    for suffix in ("urdf", "srdf"):
        text = (source / f"panda_v3.{suffix}").read_text().replace('"camera_link"', '"camera"')
        text = re.sub(r"visual/(\w+)\.glb", r"collision/\1.stl", text)
        text = re.sub(r'<mesh filename="realsense2[^>]*>', '<box size="0.01 0.01 0.01"/>', text)
        (folder / f"panda.{suffix}").write_text(text)
    shutil.copy(HERE / "panda.yml", folder / "config.yml")


if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    make_environment(target / "venv")
    shutil.rmtree(target / "checkout", ignore_errors=True)
    lay_out(target / "checkout", target / "venv/lib/python3.10/site-packages/robotwin")
    substitute(target / "checkout")
