"""What RoboTwin needs a GPU or large packages for. The stand-in's `envs/__init__.py` imports this first."""

import json
import os
import sys
from functools import partialmethod
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import yaml

ROOT = Path.cwd()
PANDA = ROOT / "assets/embodiments/stand-in-panda"

os.environ.update(json.loads((ROOT / "vulkan.json").read_text()), ROBOTWIN_ASSETS_ROOT=str(ROOT))
# Only point clouds and cuRobo use these.
for name in (
    *("torch", "torch.multiprocessing", "open3d", "robotwin.assets", "curobo", "curobo.util"),
    *("curobo.types.math", "curobo.types.robot", "curobo.wrap.reacher.motion_gen"),
):
    sys.modules[name] = MagicMock(Tensor=type("Tensor", (), {}))


class StandInPlanner:
    """mplib's straight-line motions, with the methods that RoboTwin calls on cuRobo."""

    def __init__(self, base, *_, **__):
        import mplib

        self.planner = mplib.Planner(str(PANDA / "panda.urdf"), "panda_hand", srdf=str(PANDA / "panda.srdf"))
        self.planner.set_base_pose(mplib.Pose(base.p, base.q / np.linalg.norm(base.q)))

    def plan_path(self, qpos, pose, **_):
        import mplib

        goal, qpos = mplib.Pose(pose.p, pose.q), np.concatenate([qpos[:7], [0.04, 0.04]])
        plan = self.planner.plan_screw(goal, qpos, time_step=1 / 250)
        return plan if plan["status"] == "Success" else {"status": "Fail"}

    def plan_batch(self, qpos, poses, **_):
        plans = [self.plan_path(qpos, pose) for pose in poses]
        return {key: [plan.get(key) for plan in plans] for key in ("status", "position")}

    def plan_grippers(self, start, end):
        return {"num_step": 200, "per_step": (end - start) / 200, "result": np.linspace(start, end, 200)}


def patch():
    import sapien
    from envs import _base_task
    from envs.robot import robot

    robot.CuroboPlanner = StandInPlanner
    set_shader = sapien.render.set_camera_shader_dir
    sapien.render.set_camera_shader_dir = lambda _: set_shader("default")  # in place of ray tracing
    _base_task.Base_Task.setup_scene = partialmethod(_base_task.Base_Task.setup_scene, shadow=False)
    # The packaging reads its own copies of the look-up tables, where RoboTwin reads the checkout's.
    for name, module in list(sys.modules.items()):
        if name.startswith("envs.") and hasattr(module, "load_task_config"):
            module.load_task_config = lambda name: yaml.safe_load(
                (ROOT / f"task_config/{name}.yml").read_text()
            )
