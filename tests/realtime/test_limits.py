"""The limits and the warnings that `drive` and `serve` share. Expected values are worked out by hand."""

import numpy as np
import pytest

from embodia.embodiment import Camera, Embodiment, Observation, Part
from embodia.errors import InputError
from embodia.policies.profile import Columns, Profile
from embodia.realtime.limits import Limits, LimitSettings
from embodia.realtime.watcher import Watcher

PARTS = (
    Part(name="arm", size=3, meaning="joint_position", unit="deg"),
    Part(name="hand", size=1, meaning="gripper", open=100, closed=0),
)
ARM = Embodiment(robot="arm", fps=30, cameras=(Camera(name="top"),), state=PARTS, action=PARTS)
COLUMNS = Columns(
    names=("pan.pos", "lift.pos", "roll.pos", "grip.pos"), low=(-50, -100, 5, 0), high=(50, 20, 5, 60)
)
PROFILE = Profile(
    state=COLUMNS,
    action=COLUMNS,
    max_step=(2, 4, 0, 60),
    max_tracking_error=(6, 1, 0, 60),
    min_state_magnitude=5,
)
RNG = np.random.default_rng(0)


def limits(**overrides):
    return Limits(ARM, PROFILE, LimitSettings.split_from(overrides)[0])


def of_one_part(part, low, high, max_step):
    robot = Embodiment(robot="arm", fps=30, cameras=(), state=(), action=(part,))
    action = Columns(names=Columns.numbered(robot.action).names, low=low, high=high)
    return Limits(robot, Profile(state=Columns(names=()), action=action, max_step=max_step))


def test_an_action_is_kept_in_the_range_and_near_the_one_before():
    assert limits().limit(np.array([90, -10, 9, 70]), None).tolist() == [50, -10, 5, 60]
    assert limits().limit(np.array([90, -10, 9, 70]), np.array([0, np.nan, 5, 0])).tolist() == [2, -10, 5, 60]


def test_a_robot_outside_the_range_comes_in_gradually_even_in_a_column_that_never_moved():
    assert limits().limit(np.array([0, 0, 5, 0]), np.array([80, 0, 45, 0])).tolist() == [78, 0, 41, 0]


def test_a_chunk_starts_as_near_to_the_measured_pose_as_in_training():
    chunk = np.tile([40.0, -40, 5, 0], (3, 1))
    state = np.array([10, 0, 5, 0], np.float32)
    assert limits().limit_chunk(chunk, state)[:, :2].tolist() == [[16, -4], [18, -8], [20, -12]]
    assert limits(**{"limits.max_step": 1}).limit_chunk(chunk, state)[:, 0].tolist() == [11, 12, 13]


def test_a_delta_has_a_range_and_no_largest_step():
    delta = of_one_part(Part(name="x", size=1, meaning="position_delta"), (-1,), (1,), (0.1,))
    assert delta.limit(np.array([3.0]), np.array([-1.0])).tolist() == [1]


def test_a_rotation_that_is_written_with_other_numbers_is_not_turned():
    part = Part(name="r", size=4, meaning="rotation", rotation="quat_xyzw")
    quaternion = of_one_part(part, (0, 0, 0.5, 0.7), (0, 0, 0.7, 0.9), (0.01,) * 4)
    same = np.array([0, 0, 0.6, 0.8])
    assert quaternion.limit(-same, same) == pytest.approx(same)
    assert np.linalg.norm(quaternion.limit(np.array([0, 0, 1.0, 0]), same)) == pytest.approx(1)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"limits.max_step": [1, 2, 3, 4]}, [1, 2, 3, 4]),
        ({"limits.max_step.lift.pos": 1}, [2, 1, 4, 60]),
        ({"limits": {"max_step": {"arm": 3, "grip.pos": 5}}}, [3, 3, 3, 5]),
    ],
)
def test_the_user_sets_limits_by_list_or_by_name(overrides, expected):
    assert limits(**overrides).max_step.tolist() == expected


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"limits.max_step": 0}, "above 0"),
        ({"limits.max_step": "fast"}, "give a number"),
        ({"limits.low": [1, 2]}, "one for each of pan.pos"),
        ({"limits.low.pan": 1}, "no 'pan'"),
        ({"limits.low.pan.pos": 70}, "from 70 down to 50"),
        ({"limits.step": 1}, "no such key"),
    ],
)
def test_a_wrong_limit_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        limits(**overrides)


def test_without_a_profile_nothing_is_limited():
    unknown = Limits(ARM, Profile.unknown(ARM))
    assert unknown.are_unknown
    assert unknown.describe()["low"] == [None] * 4
    assert unknown.limit(np.full(4, 1e6), np.zeros(4)).tolist() == [1e6] * 4


def warnings(states, pictures=None):
    watcher = Watcher(ARM, PROFILE)
    pictures = RNG.integers(0, 256, (len(states), 8, 8, 3), np.uint8) if pictures is None else pictures
    observations = (
        Observation({"top": picture}, np.array(state))
        for state, picture in zip(states, pictures, strict=True)
    )
    return [warning for observation in observations for warning in watcher.check(observation)]


def test_a_state_in_other_units_is_warned_of_once():
    pose = np.array([30, -80, 5, 50.0])
    assert warnings([pose, pose * 1.3]) == []
    [too_large] = warnings([pose * [57.3, 57.3, 57.3, 1]] * 2)
    assert "pan.pos is 1.72e+03, against -50 to 50" in too_large
    [too_small] = warnings([pose / [57.3, 57.3, 57.3, 1]] * 2)  # these values lie near the ranges
    assert "far smaller" in too_small


def test_a_black_camera_and_a_frozen_one_are_warned_of_once():
    moving = np.linspace([10, -80, 5, 50], [30, -80, 5, 50], 30)
    [black] = warnings(moving, RNG.integers(0, 6, (30, 8, 8, 3), np.uint8))
    assert "top is black" in black
    grey = np.full((120, 8, 8, 3), 128, np.uint8)
    [frozen] = warnings(moving, grey[:30])
    assert "top seems frozen" in frozen
    assert warnings(moving[0] + RNG.normal(0, 1e-3, (30, 4)), grey[:30]) == []  # at rest, with noise
    assert len(warnings([moving[0]] * 120, grey)) == 1
