"""The short cuts leave ManiSkill's numbers as they are. test_maniskill.py compares its usual pictures."""

import runpy
from contextlib import closing

import numpy as np
import pytest
import torch

from embodia import simulators
from embodia.simulators.maniskill import environment


def test_quaternions_multiply_as_in_maniskill_to_the_last_bit():
    environment.registered_tasks()
    from mani_skill.utils.geometry import rotation_conversions

    original = runpy.run_path(rotation_conversions.__file__)["quaternion_raw_multiply"]
    ours = rotation_conversions.quaternion_raw_multiply
    assert ours.__module__.startswith("embodia")
    left, right = torch.randn(2, 200, 1, 4, generator=torch.Generator().manual_seed(0))
    for a, b in [*zip(left, right, strict=True), (left, right), (left[0].double(), right[0])]:
        torch.testing.assert_close(ours(a, b), original(a, b), rtol=0, atol=0)


@pytest.mark.slow
def test_an_environment_map_is_still_reflected(tmp_path):
    from PIL import Image

    Image.new("RGB", (8, 8), "white").save(sky := str(tmp_path / "sky.png"))

    def picture(obs_mode, take):
        with closing(simulators.create("maniskill:PushCube-v1")._make(obs_mode=obs_mode)) as env:
            env.reset(seed=0)
            env.unwrapped.scene.sub_scenes[0].set_environment_map_from_files(*[sky] * 6)
            return take(env)

    ours = picture("none", lambda env: environment.observe(env)[0].pictures["base_camera"])
    theirs = picture("rgb", lambda env: env.unwrapped.get_obs()["sensor_data"]["base_camera"]["rgb"][0].cpu())
    np.testing.assert_array_equal(ours, theirs)


def test_the_remembered_pose_of_the_hand_follows_it_bit_for_bit():
    with closing(simulators.create("maniskill:PushCube-v1", {"gpu_physics": False})) as simulator:
        scenes = simulator.start([0], "nominal")
        arm = simulator._envs[0].unwrapped.agent.controller.controllers["arm"]
        for _ in range(3):
            scenes.step([0], np.full((1, 4), 0.5, np.float32))
            expected = (arm.root_link.pose.inv() * arm.ee_link.pose).raw_pose
            arm.ee_pose_at_base.raw_pose.zero_()
            np.testing.assert_array_equal(arm.ee_pose_at_base.raw_pose, expected)
