import numpy as np
import pytest
import torch
from lerobot.policies.cosmos3.processor_cosmos3 import axis_angle_to_matrix, matrix_to_rot6d, rot6d_to_matrix
from scipy.spatial.transform import RigidTransform, Rotation

from embodia.datasets import rotations
from embodia.embodiment import Embodiment, Part
from embodia.policies.actions import ActionSpace, Range
from tests.robots import DROID

HAND = (
    Part(name="position", size=3, meaning="position", unit="m"),
    Part(name="rotation", size=4, meaning="rotation", rotation="quat_xyzw"),
    Part(name="width", size=1, meaning="gripper", unit="m", open=0.103, closed=0),
)
TWO_HANDS = Embodiment(robot="genrobot_grippers", fps=30, cameras=(), state=HAND * 2, action=HAND * 2)


def test_the_model_sees_one_minus_droids_gripper():
    space, rows = ActionSpace(DROID, rot6d=False, relative=False), np.array([[0.3] * 7 + [0.2]])
    np.testing.assert_allclose(space.actions(rows, rows[0]), [[0.3] * 7 + [0.8]])
    np.testing.assert_allclose(space.states(rows, rows[0]), [[0.3] * 7 + [0.8]])
    np.testing.assert_allclose(space.commands(np.array([[0.3] * 7 + [0.8]]), rows[0]), rows, atol=1e-6)


def test_each_hand_is_relative_to_its_own_pose_at_the_windows_start():
    rng = np.random.default_rng(0)
    hands = [
        (rng.normal(size=(5, 3)), Rotation.random(5, rng), rng.uniform(0, 0.1, (5, 1))) for _ in range(2)
    ]
    rows = np.concatenate(
        [np.c_[at, turn.as_quat(canonical=True), width] for at, turn, width in hands], axis=1
    )
    expected = []
    for at, turn, width in hands:
        matrices = RigidTransform.from_components(at, turn).as_matrix()
        moved = np.linalg.inv(matrices[0]) @ matrices[1:]
        expected += [moved[:, :3, 3], moved[:, :3, 0], moved[:, :3, 1], width[1:]]
    space = ActionSpace(TWO_HANDS, rot6d=True, relative=True)
    seen = space.actions(rows[1:], rows[0])
    np.testing.assert_allclose(seen, np.concatenate(expected, axis=1), atol=1e-6)
    back = space.commands(seen, rows[0])
    for quaternion in (back[:, 3:7], back[:, 11:15]):
        quaternion *= np.sign(quaternion[:, 3:])
    np.testing.assert_allclose(back, rows[1:], atol=1e-5)


def test_rot6d_is_lerobots_both_ways():
    turn = Part(name="turn", size=3, meaning="rotation_delta", rotation="axis_angle")
    space = ActionSpace(
        Embodiment(robot="arm", fps=20, cameras=(), state=(), action=(turn,)), rot6d=True, relative=False
    )
    rng = np.random.default_rng(0)
    turns = rng.normal(0, 0.5, (6, 3))
    seen = space.actions(turns, np.zeros(0))
    np.testing.assert_allclose(seen, matrix_to_rot6d(axis_angle_to_matrix(torch.tensor(turns))), atol=1e-6)
    rough = seen + rng.normal(0, 0.1, seen.shape)
    np.testing.assert_allclose(
        rotations.load(rough, "rot6d").as_matrix(), rot6d_to_matrix(torch.tensor(rough)), atol=1e-6
    )


def test_quantiles_become_minus_one_and_one_and_still_columns_stay_finite():
    ramp, rare, constant = np.arange(1001.0), np.r_[np.zeros(1000), 4], np.full(1001, -1.0)
    scale = Range.of(np.c_[ramp, rare, constant]).affine()
    assert scale(np.array([[10, 0, -1], [990, 4, -1]])) == pytest.approx(
        np.array([[-1, -1, 0], [1, 1, 0]]), abs=1e-6
    )
