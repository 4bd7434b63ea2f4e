import numpy as np
import pytest
from pytest import approx

from embodia.datasets.card import CardPart
from embodia.datasets.convert import alignment
from embodia.datasets.episode import BadEpisode


def about_z(form, angle):
    cos, sin = np.cos(angle), np.sin(angle)
    return {
        "euler_xyz": [0, 0, angle],
        "axis_angle": [0, 0, angle],
        "quat_xyzw": [0, 0, np.sin(angle / 2), np.cos(angle / 2)],
        "quat_wxyz": [np.cos(angle / 2), 0, 0, np.sin(angle / 2)],
        "rot6d": [cos, sin, 0, -sin, cos, 0],
    }[form]


@pytest.mark.parametrize("form", ["euler_xyz", "axis_angle", "quat_xyzw", "quat_wxyz", "rot6d"])
def test_a_rotation_takes_the_short_way_across_pi_at_an_even_pace(form):
    values = np.array([about_z(form, 2.5), about_z(form, -2.5)])
    part = CardPart(name="r", meaning="rotation", rotation=form, size=values.shape[1], source="pose")
    [found] = alignment.resample(part, np.array([0.0, 1]), values, np.array([0.25]))
    assert found == approx(about_z(form, 2.5 + (2 * np.pi - 5) / 4))


def test_repeated_and_disordered_stamps():
    part = CardPart(name="x", meaning="other", size=1, source="x")
    times = np.array([0.0, 2, 1, 1, 3])
    assert alignment.resample(part, times, 10 * times[:, None], np.array([0.5, 1.5]))[:, 0] == approx([5, 15])


def test_a_dropped_picture_does_not_shorten_time():
    camera = np.delete(np.arange(20) / 10, 7)
    assert alignment.timeline({"camera": camera}, {}, 10) == approx(np.arange(20) / 10)


def between(values, meaning="joint_position", unit="rad", **keys):
    """Samples are 0.1 s apart, and the frames lie a quarter and three quarters of the way to the second."""
    values = np.array(values, float).reshape(len(values), -1)
    part = CardPart(name="x", meaning=meaning, unit=unit, size=values.shape[1], source="x", **keys)
    return alignment.resample(part, np.arange(len(values)) / 10, values, np.array([0.025, 0.075])).squeeze()


@pytest.mark.parametrize(
    ("meaning", "has_unit"), [("joint_position", True), ("other", True), ("other", False)]
)
@pytest.mark.parametrize("unit", ["rad", "deg"])
@pytest.mark.parametrize(
    ("samples", "expected"), [([170, -170], [175, -175]), ([-176, 168], [-180, 172]), ([350, 10], [355, 5])]
)
def test_an_angle_wraps_the_short_way_and_stays_in_its_range(meaning, has_unit, unit, samples, expected):
    scale = np.pi / 180 if unit == "rad" else 1
    found = between(np.multiply(samples, scale), meaning, unit if has_unit else "unknown") / scale
    assert found[1] == approx(expected[1])
    assert abs(found[0]) == approx(abs(expected[0]))


@pytest.mark.parametrize(
    ("samples", "meaning", "unit"),
    [
        ([-3.1, 3.1], "joint_position", "m"),
        ([-179, 179], "position", "mm"),
        ([-3.1, 3.1], "joint_position", "deg"),
        ([-3.1, 3.1], "joint_delta", "rad"),
        ([-3.1, 3.1], "joint_velocity", "unknown"),
        ([-3.1, 3.1], "other", "rad/s"),
        ([0, 360], "gripper", "unknown"),
        ([-2, 2], "joint_position", "rad"),
        ([-3.1, 3.1, 9], "joint_position", "rad"),
    ],
)
def test_what_does_not_wrap_is_interpolated_straight(samples, meaning, unit):
    assert between(samples, meaning, unit) == approx(np.interp([0.25, 0.75], [0, 1], samples[:2]))


@pytest.mark.parametrize(
    ("form", "unit", "samples", "expected"),
    [
        ("euler_xyz", "deg", [[10, 20, 170], [10, 20, -170]], [[10, 20, 175], [10, 20, -175]]),
        ("euler_xyz", "deg", [[200, 20, 350], [200, 20, 10]], [[200, 20, 355], [200, 20, 5]]),
        ("euler_xyz", "rad", [[0.1, 2, 0.2], [0.1, 2.4, 0.2]], [[0.1, 2.1, 0.2], [0.1, 2.3, 0.2]]),
        ("axis_angle", "rad", [[0, 4, 0], [0, 4.4, 0]], [[0, 4.1, 0], [0, 4.3, 0]]),
    ],
)
def test_a_rotation_keeps_the_unit_and_the_range_that_it_was_recorded_in(form, unit, samples, expected):
    assert between(samples, "rotation", unit, rotation=form) == approx(np.array(expected))


def test_of_two_commands_with_one_stamp_the_later_holds():
    part = CardPart(name="x", meaning="other", size=1, source="x", hold=True)
    found = alignment.resample(part, np.array([0.0, 1, 1]), np.array([[5], [6], [7]]), np.array([0.5, 1.5]))
    assert found.tolist() == [[5], [7]]


def test_an_absurd_rate_is_refused_before_any_frame_is_made():
    with pytest.raises(BadEpisode, match="Lower the fps"):
        alignment.timeline({}, {"x": np.array([0.0, 2])}, 1e12)
