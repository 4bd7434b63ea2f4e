"""This module spares ManiSkill some work that is slow on a CPU. No bit of a picture or a state changes."""

from typing import Any
from weakref import WeakSet

import numpy as np

_cameras_seen: WeakSet[Any] = WeakSet()


def skip_reflection_table(base_env: Any) -> None:
    """Give new cameras an empty table of reflections, unless their scene has an environment map to reflect.

    The renderer would compute that table (the BRDF lookup) for its first picture, in ten seconds of a core.
    """
    from sapien.render import RenderTexture

    for sensor in base_env.scene.sensors.values():
        if sensor in _cameras_seen or not hasattr(sensor, "camera"):
            continue
        _cameras_seen.add(sensor)
        for scene, camera in zip(base_env.scene.sub_scenes, sensor.camera._render_cameras, strict=True):
            if scene.render_system.cubemap is None:
                camera.set_texture(
                    "BRDFLUT", RenderTexture(np.zeros((1, 1, 4), np.uint8), 2, "R8G8B8A8Unorm")
                )


def multiply_lone_quaternions_in_numpy() -> None:
    """Replace ManiSkill's product of quaternions by one that is quicker for a single pair on the CPU.

    End-effector control takes 13 products a step, each of 28 torch calls, which cost more than the physics.
    """
    import torch
    from mani_skill.utils.geometry import rotation_conversions

    in_torch = rotation_conversions.quaternion_raw_multiply

    def is_lone(quaternions: torch.Tensor) -> bool:
        is_plain = quaternions.is_cpu and not quaternions.requires_grad
        return is_plain and quaternions.shape == (1, 4) and quaternions.dtype == torch.float32

    def multiply(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        if not (is_lone(a) and is_lone(b)):
            return in_torch(a, b)
        aw, ax, ay, az = a.numpy()[0]
        bw, bx, by, bz = b.numpy()[0]
        # The terms are in ManiSkill's order, so that they are rounded alike.
        w = aw * bw - ax * bx - ay * by - az * bz
        x = aw * bx + ax * bw + ay * bz - az * by
        y = aw * by - ax * bz + ay * bw + az * bx
        z = aw * bz + ax * by - ay * bx + az * bw
        return torch.from_numpy(np.array([[w, x, y, z]]))

    rotation_conversions.quaternion_raw_multiply = multiply


def remember_the_hands_pose() -> None:
    """Have end-effector control work out the hand's pose once for each step on the CPU, and not twice."""
    from mani_skill.agents.controllers.pd_ee_pose import PDEEPosController
    from mani_skill.utils.structs import Pose

    compute = PDEEPosController.ee_pose_at_base.fget

    def pose_at_base(controller: Any) -> Any:
        if controller.scene.gpu_sim_enabled:
            return compute(controller)
        poses = [link._objs[0].entity_pose for link in (controller.root_link, controller.ee_link)]
        key = [(pose.p.tobytes(), pose.q.tobytes()) for pose in poses]
        if getattr(controller, "_poses_of_last_call", None) != key:
            controller._poses_of_last_call = key
            controller._last_pose_at_base = compute(controller).raw_pose
        return Pose(controller._last_pose_at_base.clone())  # a controller may change its target in place

    PDEEPosController.ee_pose_at_base = property(pose_at_base)
