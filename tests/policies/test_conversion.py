"""Exact conversions of units and rotation forms, judged by SciPy and by arithmetic."""

from itertools import permutations

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from embodia.embodiment import ROTATION_SIZES, Embodiment, Part
from embodia.policies.actions import ActionSpace
from embodia.policies.conversion import VectorConversion
from embodia.policies.profile import Columns

TURNS = Rotation.random(20, rng=0)
SPELLINGS = {
    ("euler_xyz", "rad"): TURNS.as_euler("xyz"),
    ("euler_xyz", "deg"): TURNS.as_euler("xyz", degrees=True),
    ("axis_angle", "rad"): TURNS.as_rotvec(),
    ("axis_angle", "degrees"): TURNS.as_rotvec(degrees=True),
    ("quat_xyzw", "1"): TURNS.as_quat(),
    ("quat_wxyz", "unknown"): TURNS.as_quat(scalar_first=True),
    ("rot6d", "1"): np.hstack([TURNS.apply([1, 0, 0]), TURNS.apply([0, 1, 0])]),
}


def rotation(form, unit, meaning="rotation"):
    return Part(name="hand", size=ROTATION_SIZES[form], meaning=meaning, rotation=form, unit=unit)


def part(meaning, unit, **keys):
    return Part(name="hand", size=3, meaning=meaning, unit=unit, **keys)


def robot(*parts):
    return Embodiment(robot="arm", fps=10, cameras=(), state=parts, action=parts)


def test_each_form_and_unit_of_a_rotation_becomes_each_other():
    for source, target in permutations(SPELLINGS, 2):
        assert robot(rotation(*source)).misfits(robot(rotation(*target)), converted=True) == []
        convert = VectorConversion((rotation(*source),), (rotation(*target),))
        for got, key in (convert(SPELLINGS[source]), target), (convert.inverse(SPELLINGS[target]), source):
            if key[0].startswith("quat"):
                got *= np.sign((got * SPELLINGS[key]).sum(axis=1, keepdims=True))
            np.testing.assert_allclose(got, SPELLINGS[key], atol=1e-5 * np.abs(SPELLINGS[key]).max())


@pytest.mark.parametrize(
    ("meaning", "source", "target", "factor"),
    [
        ("position", "m", "mm", 1000),
        ("position_delta", "mm", "cm", 0.1),
        ("joint_position", "rad", "deg", 180 / np.pi),
        ("joint_velocity", "deg/s", "rad/s", np.pi / 180),
    ],
)
def test_a_unit_is_scaled(meaning, source, target, factor):
    assert robot(part(meaning, source)).misfits(robot(part(meaning, target)), converted=True) == []
    convert = VectorConversion((part(meaning, source),), (part(meaning, target),))
    np.testing.assert_allclose(convert(np.array([1, -2, 0.5])), np.array([1, -2, 0.5]) * factor, rtol=1e-6)
    assert convert.describe("action") == [f"action hand from {source} to {target}"]


def test_the_parts_after_a_rotation_move_with_its_width():
    source = (rotation("quat_wxyz", "1"), part("gripper", "mm", open=80, closed=0), part("other", "px"))
    target = (rotation("euler_xyz", "deg"), part("gripper", "command", open=-1, closed=1), source[2])
    chunks = np.tile([0.5**0.5, 0, 0, 0.5**0.5, 80, 40, 0, 1, 2, 3], (2, 4, 1))
    expected = np.tile([0, 0, 90, -1, 0, 1, 1, 2, 3], (2, 4, 1))
    np.testing.assert_allclose(VectorConversion(source, target)(chunks), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("policy", "simulator", "cause"),
    [
        (part("position_delta", "m"), part("position_delta", "0.1 m"), "hand is a scaled command"),
        (part("position_delta", "0.05 m"), part("position_delta", "0.1 m"), "hand is a scaled command"),
        (part("position", "unknown"), part("position", "m"), "between the units unknown and m"),
        (part("joint_position", "percent"), part("joint_position", "rad"), "units percent and rad"),
        (part("other", "m"), part("other", "rad"), "units m and rad"),
        (part("other", "m/s"), part("other", "mm"), "units m/s and mm"),
        (part("gripper", "m", open=1, closed=0), part("gripper", "mm"), "only one says when hand is open"),
        (rotation("euler_xyz", "unknown"), rotation("quat_xyzw", "unknown"), "no exact conversion"),
        (rotation("euler_xyz", "0.5 rad"), rotation("axis_angle", "0.5 rad"), "scaled command"),
        (rotation("rot6d", "1"), rotation("axis_angle", "0.5 rad"), "scaled command"),
        (rotation("rot6d", "1"), rotation("rot6d", "1", "rotation_delta"), "against 6 rotation_delta"),
    ],
)
def test_what_is_not_exact_is_refused_by_name(policy, simulator, cause):
    _, about_action = robot(policy).misfits(robot(simulator), converted=True)
    assert cause in about_action


def test_a_scaled_command_changes_only_its_form():
    policy = rotation("rot6d", "0.5 rad", "rotation_delta")
    simulator = rotation("axis_angle", "0.5 rad", "rotation_delta")
    assert robot(policy).misfits(robot(simulator), converted=True) == []
    commands = VectorConversion((policy,), (simulator,))(SPELLINGS["rot6d", "1"])
    np.testing.assert_allclose(commands, TURNS.as_rotvec(), atol=1e-5)


def test_what_is_no_rotation_becomes_nan_and_no_actions_stay_none():
    convert = VectorConversion((rotation("quat_xyzw", "1"),), (rotation("axis_angle", "rad"),))
    rows = np.array([[0, 0, 0, 0], [np.nan, 0, 0, 1], [0, 0, 0, 1]])
    np.testing.assert_array_equal(convert(rows), [[np.nan] * 3, [np.nan] * 3, [0] * 3])
    assert convert(rows[:0]).shape == (0, 3)


ROLLS = np.array([[170.0, 0, 0], [190, 0, 0]])  # a hand that points down rolls through half a turn


@pytest.mark.parametrize(
    ("form", "unit", "trained"),
    [
        ("euler_xyz", "deg", ROLLS),
        ("euler_xyz", "deg", np.array([[170.0, 0, 170], [-170, 0, -170]])),
        ("axis_angle", "deg", ROLLS),
        ("quat_xyzw", "1", -Rotation.from_euler("xyz", ROLLS, degrees=True).as_quat()),
    ],
)
def test_a_policy_gets_the_spelling_of_its_training_data(form, unit, trained):
    sensed = VectorConversion((rotation(form, unit),), (rotation("rot6d", "1"),))(trained)
    usual = Columns.spanning(trained)
    convert = VectorConversion((rotation("rot6d", "1"),), (rotation(form, unit),), usual_target=usual)
    np.testing.assert_allclose(convert(sensed), trained, atol=1e-3)


def test_a_model_sees_the_same_poses_in_degrees_as_in_radians():
    seen = []
    for unit in ("rad", "deg"):
        space = ActionSpace(
            robot(part("position", "m"), rotation("euler_xyz", unit)), rot6d=True, relative=True
        )
        poses = np.hstack([TURNS.as_rotvec(), SPELLINGS["euler_xyz", unit]]).astype(np.float32)
        seen.append(space.actions(poses, poses[0]))
        np.testing.assert_allclose(space.commands(seen[-1], poses[0]), poses, atol=1e-3)
    np.testing.assert_allclose(*seen, atol=1e-5)
