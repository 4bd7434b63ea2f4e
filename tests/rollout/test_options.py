"""An end at the first success, and a bias or noise on the commands."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from embodia.embodiment import Part
from embodia.errors import InputError
from embodia.rollout import collect
from embodia.rollout.disturbances import conditions
from tests.eval import toy

ACTION = (
    Part(name="left_hand", size=3, meaning="position_delta"),
    Part(name="joints", size=4, meaning="joint_position"),
    Part(name="gripper", size=1, meaning="gripper"),
)
ARM = SimpleNamespace(embodiment=toy.POINT.model_copy(update={"action": ACTION}), variations=["plain"])


def standing_at(place):
    return lambda situations: np.full((len(situations), 4, 1), place)


class TimedLine(toy.Line):
    def step(self, episodes, actions):
        return [replace(status, truncated=status.over) for status in super().step(episodes, actions)]


def test_a_success_ends_its_episode_alone_and_is_no_truncation_even_at_the_time_limit():
    arrivals = [2, toy.STEPS, 99]

    def act(situations):
        return [(one.step + 1 + np.arange(4)[:, None] >= arrivals[one.seed]) * 1.0 for one in situations]

    episodes = collect(TimedLine(arrivals), act, end_at_success=True, keep_observations=True)
    assert [(len(one.actions), one.first_success, one.truncated) for one in episodes] == [
        (2, 2, False),
        (toy.STEPS, toy.STEPS, False),
        (toy.STEPS, None, True),
    ]
    assert [one.final_observation is not None for one in episodes] == [False, False, True]


@pytest.mark.parametrize(
    ("name", "bias"),
    [
        ("bias_left_hand_y_0.25", [0, 0.25, 0, 0, 0, 0, 0, 0]),
        ("bias_joints_3_-0.5", [0, 0, 0, 0, 0, 0, -0.5, 0]),
        ("bias_joints_0.5", [0, 0, 0, 0.5, 0.5, 0.5, 0.5, 0]),
        ("bias_gripper_1", [0, 0, 0, 0, 0, 0, 0, 1]),
    ],
)
def test_a_bias_names_a_part_or_one_of_its_columns(name, bias):
    assert conditions(ARM, name).bias.tolist() == bias


@pytest.mark.parametrize(
    "name", ["bias", "bias_0.3", "bias_left_hand_y", "bias_joints_3", "bias_joints_4_0.1", "bias_gripper_nan"]
)
def test_a_bias_that_is_unclear_is_refused_with_the_names_to_choose_from(name):
    with pytest.raises(InputError, match=r"bias_WHERE_AMOUNT.*left_hand_z, joints_0"):
        conditions(ARM, name)


@pytest.mark.parametrize(
    ("unit", "std"),
    [("cm", 1), ("0.1 m", 0.1), ("0.02 m", 0.5), ("-0.1 rad", 0.2), ("0.5 rad from the default", 0.04)],
)
def test_noise_is_a_centimetre_or_a_fiftieth_of_a_radian_in_any_scaled_unit(unit, std):
    action = (Part(name="x", size=1, meaning="other", unit=unit), ACTION[0])
    arm = SimpleNamespace(embodiment=toy.POINT.model_copy(update={"action": action}), variations=["plain"])
    assert conditions(arm, "action_noise").noise.tolist() == [std, 0, 0, 0]


def test_a_bias_reaches_the_simulator_at_every_step():
    scenes = toy.Line([0])
    biased = conditions(toy.Simulator(""), "bias_x_0.25")
    (episode,) = collect(scenes, standing_at(0.75), conditions=biased)
    assert scenes.places[0][1:] == [1.0] * toy.STEPS
    assert np.ravel(episode.actions).tolist() == [1.0] * toy.STEPS  # which a video replays
