"""ManiSkill's options for cheaper episodes, rewards and the goal as state."""

from contextlib import closing

import h5py
import numpy as np
import pytest
from scipy.spatial import ConvexHull

from embodia import simulators
from embodia.datasets.readers.maniskill import ManiSkillReader
from embodia.errors import InputError
from embodia.platform.storage import Source
from embodia.simulators.maniskill.meshes import Mesh, simplify

TASK = "maniskill:PickCube-v1"
CHEAP = {"gpu_physics": False, "light_meshes": True, "rebuild": False}


@pytest.fixture(scope="module")
def cheap():
    options = CHEAP | {"extra_state": True, "reward_mode": "normalized_dense"}
    with closing(simulators.create(TASK, options)) as simulator:
        yield simulator


def first_picture(simulator, variation="nominal"):
    [observation] = simulator.start([7], variation).observe([0])
    return observation.pictures["base_camera"].astype(float)


def test_a_simplified_sphere_has_far_fewer_triangles_and_is_still_that_sphere():
    normals = np.random.default_rng(0).normal(size=(5000, 3))
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    sphere = Mesh(0.05 * normals, ConvexHull(normals).simplices, normals, normals[:, :2])
    light = simplify(sphere, cell=0.01)
    assert len(light.triangles) < len(sphere.triangles) / 8
    np.testing.assert_allclose(np.linalg.norm(light.vertices, axis=1), 0.05, atol=0.001)
    a, b, c = light.vertices[light.triangles].swapaxes(0, 1)
    area = np.linalg.norm(np.cross(b - a, c - a), axis=1).sum() / 2
    assert area == pytest.approx(4 * np.pi * 0.05**2, rel=0.05)


def test_the_state_holds_what_maniskill_gives_its_policies_in_recordings_too(cheap, tmp_path):
    assert cheap.record([7], tmp_path, "one") == 1
    with h5py.File(tmp_path / "one.h5") as file:
        actions = file["traj_0/actions"][:]
        names = ("agent/qpos", "extra/goal_pos", "extra/is_grasped", "extra/tcp_pose")
        stored = np.column_stack([file[f"traj_0/obs/{name}"][:] for name in names])
        picture = file["traj_0/obs/sensor_data/base_camera/rgb"][0]
    assert not (picture[..., 1] > 2.0 * picture[..., 0] + 50).any()  # the green goal is hidden
    reader = ManiSkillReader(Source(tmp_path))
    with reader.open(next(reader.episodes())) as recording:
        assert reader.usual_card(recording).embodiment == cheap.embodiment
    assert cheap.options_for(cheap.embodiment) == {"extra_state": True}

    scenes = cheap.start([7], "nominal")
    statuses = [scenes.step([0], action[None])[0] for action in actions]
    np.testing.assert_allclose(scenes.observe([0])[0].state, stored[-1], atol=1e-4)
    assert 0 < statuses[0].reward < 0.2
    assert (statuses[-1].success, statuses[-1].reward) == (True, 1)


def test_an_episode_does_not_begin_with_the_grasp_that_ended_the_last(cheap, tmp_path):
    assert cheap.record([6, 7], tmp_path, "two") == 2
    with h5py.File(tmp_path / "two.h5") as file:
        grasps = [file[f"traj_{episode}/obs/extra/is_grasped"][:] for episode in (0, 1)]
        actions = file["traj_1/actions"][:]
    assert [(grasp[0], grasp[-1]) for grasp in grasps] == [(False, True)] * 2

    scenes = cheap.start([7], "nominal")
    for action in actions:
        scenes.step([0], action[None])
    column = 9 + 3  # after the joints and the goal
    assert scenes.observe([0])[0].state[column] == 1
    assert cheap.start([8], "nominal").observe([0])[0].state[column] == 0


@pytest.mark.parametrize("options", [{"as_registered": True}, {"control_mode": "pd_joint_pos"}])
def test_the_expert_refuses_a_control_mode_that_it_cannot_act_in(options):
    with pytest.raises(InputError, match="control_mode=pd_ee_delta_pos"):
        simulators.create(TASK, options).check_expert()
    simulators.create(TASK, options | {"control_mode": "pd_ee_delta_pos"}).check_expert()


def test_light_meshes_hardly_change_a_picture(cheap):
    with closing(simulators.create(TASK, {"gpu_physics": False, "extra_state": True})) as exact:
        assert 0 < np.abs(first_picture(cheap) - first_picture(exact)).mean() < 1


def test_without_rebuilds_a_variation_still_leaves_no_trace(cheap):
    nominal = first_picture(cheap)
    built = cheap._envs[0].unwrapped.scene
    np.testing.assert_array_equal(first_picture(cheap), nominal)
    assert cheap._envs[0].unwrapped.scene is built
    varied = first_picture(cheap, "colour")
    np.testing.assert_array_equal(first_picture(cheap, "colour"), varied)
    assert np.abs(varied - nominal).mean() > 10
    np.testing.assert_array_equal(first_picture(cheap), nominal)


def test_an_unknown_reward_mode_lists_the_tasks_own():
    with pytest.raises(InputError, match=r"no reward_mode shaped\. It has: .*normalized_dense"):
        simulators.create(TASK, {"reward_mode": "shaped"}).setup()
