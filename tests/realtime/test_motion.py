import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from embodia.datasets import rotations
from embodia.embodiment import ROTATION_SIZES, Embodiment, Part
from embodia.policies.profile import Columns, Profile
from embodia.realtime import motion


def rotation(meaning, form):
    return (Part(name="hand", size=ROTATION_SIZES[form], meaning=meaning, rotation=form),)


@pytest.mark.parametrize("form", ROTATION_SIZES)
def test_holding_still_keeps_a_rotation_and_adds_none(form):
    turned = rotations.store(Rotation.from_rotvec([[0.3, -0.2, 0.5]]), form)[0]
    np.testing.assert_allclose(motion.holding(rotation("rotation", form), turned), turned, rtol=1e-6)
    held = motion.holding(rotation("rotation_delta", form), turned)
    assert rotations.load(held[None], form).magnitude() == pytest.approx(0)


@pytest.mark.parametrize("form", ROTATION_SIZES)
def test_a_gentle_move_turns_the_short_way(form):
    start, target = rotations.store(Rotation.from_euler("z", [[170], [-170]], degrees=True), form)
    halfway = motion.towards(rotation("rotation", form), start, target, steps=2)
    error = rotations.load(halfway[None], form) * Rotation.from_euler("z", 180, degrees=True)
    assert error.magnitude() == pytest.approx(0, abs=1e-5)


def test_a_pose_takes_from_the_state_only_what_measures_the_same_thing():
    joint = Part(name="joint", size=1, meaning="joint_position", unit="rad")
    state = (Part(name="fingers", size=1, meaning="gripper", open=0.08, closed=0), joint)
    action = (
        joint,
        Part(name="grip", size=1, meaning="gripper", open=-1, closed=1),
        Part(name="wheel", size=1, meaning="joint_velocity"),
        Part(name="lift", size=1, meaning="position", unit="m"),
    )
    robot = Embodiment(robot="", fps=10, cameras=(), state=state, action=action)
    np.testing.assert_allclose(motion.measured_pose(robot, np.array([0.06, 2])), [2, -0.5, 0, np.nan])


def test_a_pose_goes_by_the_joints_names_and_takes_no_gripper_of_an_unknown_scale():
    arm = Part(name="arm", size=2, meaning="joint_position", unit="rad")
    gripper = Part(name="gripper", size=1, meaning="gripper")
    scaled = Part(name="gripper", size=1, meaning="gripper", open=1, closed=0)
    robot = Embodiment(robot="", fps=10, cameras=(), state=(arm, gripper), action=(arm, scaled))
    names = {
        "state": Columns(names=("pan", "lift", "grip")),
        "action": Columns(names=("lift", "pan", "grip")),
    }
    profile = Profile.unknown(robot).model_copy(update=names)
    np.testing.assert_allclose(motion.measured_pose(robot, np.array([1, 2, 85]), profile), [2, 1, np.nan])


def test_a_part_of_unknown_meaning_is_limited_from_its_last_value_after_a_hold():
    parts = (Part(name="a", size=1, meaning="other"), Part(name="b", size=1, meaning="joint_velocity"))
    np.testing.assert_allclose(motion.after_holding(parts, np.array([3, 4])), [3, 0])
