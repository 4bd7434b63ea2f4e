import numpy as np
import pytest

from embodia.embodiment import Observation, Situation
from embodia.rollout import loop as rollout
from embodia.rollout.disturbances import Conditions, conditions
from tests.eval import toy
from tests.robots import DROID
from tests.test_embodiment import COMMANDED

PLAIN = Conditions("plain")


@pytest.mark.parametrize(("chunk", "past", "delay"), [(4, 0, 0), (4, 1, 0), (5, 1, 2), (1, 2, 0), (2, 0, 3)])
def test_a_policy_sees_the_steps_that_it_should(chunk, past, delay):
    scenes, seen = toy.Line([0]), {}

    def count(situations):  # so the point's place is the number of steps taken
        (now,) = situations
        seen[now.step] = [observation.state[0] for observation in now.history]
        return [now.step + 1 + np.arange(chunk)[:, None]]

    rollout.collect(scenes, count, past=past, conditions=Conditions("plain", delay=delay))
    asked = range(0, toy.STEPS, chunk)
    assert seen == {step: [max(step - delay - ago, 0) for ago in range(past, -1, -1)] for step in asked}
    assert past + delay or scenes.looks == [list(asked)]


def test_success_at_any_step_is_told_from_success_at_the_last_and_a_nan_ends_one_episode():
    plans = {0: [0, 1, 0, 0], 1: [0, 0, 1, 1], 2: [1, np.nan, 1, 1]}

    def act(situations):
        return np.array([plans[situation.seed] for situation in situations])[..., None]

    episodes = rollout.collect(toy.Line(plans), act, seeds=list(plans))
    assert [(e.first_success, e.success_at_end, e.invalid_action, len(e.actions)) for e in episodes] == [
        (2, False, False, 12),
        (3, True, False, 12),
        (None, False, True, 0),
    ]


def test_noise_is_a_centimetre_and_follows_from_the_seed_alone():
    def places(seeds):
        scenes, noisy = toy.Line(seeds), conditions(toy.Simulator(""), "action_noise")
        rollout.collect(
            scenes, lambda situations: np.zeros((len(situations), 3, 1)), seeds=seeds, conditions=noisy
        )
        return np.array(scenes.places)[:, 1:]

    assert places(range(100)).std() == pytest.approx(0.01, rel=0.1)
    np.testing.assert_array_equal(places(range(9))[7], places([7])[0])


def test_a_grippers_sense_is_converted_on_the_way_in_and_out():
    seen = []

    def act(situations):
        seen.append(situations[0].history[-1].state[-1])
        return np.array([[[0.0] * 7 + [1.0]]])  # DROID's "closed"

    simulated = DROID.model_copy(update={"state": COMMANDED, "action": COMMANDED})
    wide_open = Observation({camera.name: None for camera in DROID.cameras}, np.array([0.0] * 7 + [1.0]))
    actions = rollout.converting(act, DROID, simulated)([Situation("", [wide_open], 0, 0)])
    assert (seen, actions[0][0, -1]) == ([0], -1)
