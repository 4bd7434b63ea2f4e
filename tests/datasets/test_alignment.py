import numpy as np
import pytest
from pytest import approx

from embodia.datasets.card import CardPart
from embodia.datasets.convert import alignment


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
