import numpy as np
import pytest

from embodia.embodiment import Situation
from embodia.rollout import Trajectory
from embodia.simulators import Status
from embodia.training.reinforcement.advantages import Outcome, generalised_advantages
from embodia.training.reinforcement.settings import GRPOSettings, PPOSettings


def outcome(steps, success=None, truncated=False, group=0, rewards=None):
    """The policy was asked every two steps."""
    return Outcome(group, tuple(rewards or [0.0] * steps), tuple(range(0, steps, 2)), success, truncated)


def values_of(episode):
    return [target.value for target in episode]


def test_gae_is_the_discounted_sum_of_one_step_errors():
    rewards, values = np.random.default_rng(0).normal(size=(2, 7))
    errors = rewards[:-1] + 0.9 * values[1:] - values[:-1]
    expected = [sum((0.9 * 0.7) ** k * error for k, error in enumerate(errors[t:])) for t in range(6)]
    assert generalised_advantages(rewards[:-1], values, 0.9, 0.7) == pytest.approx(expected)


def test_a_time_limit_bootstraps_and_an_ending_does_not():
    outcomes = [
        outcome(4, truncated=True),
        outcome(4),
        outcome(3, success=3),
        outcome(4, success=4, truncated=True),
    ]
    values = [np.array([0.1, 0.2, 0.8] if each.truncated else [0.1, 0.2]) for each in outcomes]
    targets = PPOSettings(discount=0.5, gae_lambda=1).targets(outcomes, values)
    expected = [[0.2, 0.4], [0, 0], [0.5, 1], [0.5, 1]]
    np.testing.assert_allclose(list(map(values_of, targets)), expected, atol=1e-12)

    raw = (np.array(expected) - [0.1, 0.2]).ravel()
    advantages = [target.advantage for episode in targets for target in episode]
    assert advantages == pytest.approx((raw - raw.mean()) / raw.std())


def test_nothing_after_the_first_success_counts():
    played_on = outcome(6, success=3, truncated=True, rewards=[5] * 6)
    [targets] = PPOSettings(discount=0.5, gae_lambda=1).targets([played_on], [np.full(4, 9.0)])
    assert [target.steps for target in targets] == [2, 1, 0]
    assert values_of(targets) == pytest.approx([0.5, 1, 0])


def test_the_simulators_rewards_are_summed_in_each_chunk_and_go_on_after_a_success():
    dense = outcome(3, success=1, truncated=True, rewards=[1, 2, 4])
    settings = PPOSettings(reward="simulator", discount=0.5, gae_lambda=1)
    [targets] = settings.targets([dense], [np.array([0, 0, 8.0])])
    assert values_of(targets) == pytest.approx([3 + 0.5 * 8, 4 + 0.5 * 8])


def test_without_any_reward_a_new_critic_gives_no_advantage():
    [targets] = PPOSettings().targets([outcome(4, truncated=True)], [np.zeros(3)])
    assert [target.advantage for target in targets] == [0, 0]


def test_an_answer_of_which_nothing_was_executed_spoils_no_other():
    failed = Outcome(0, (0.0, 0.0), starts=(0, 2), first_success=None, truncated=False)
    values = [np.array([0.5, np.nan]), np.array([0.5])]
    targets = PPOSettings().targets([failed, outcome(2, success=2)], values)
    assert targets == [[(-1, 0, 2), (0, 0, 0)], [(1, 1, 2)]]


def test_grpo_compares_within_each_group_and_drops_those_that_agree():
    successes = {7: [2, None, None, None], 3: [2, 4], 5: [None, None]}
    outcomes = [outcome(step or 4, step, group=group) for group, steps in successes.items() for step in steps]
    settings = GRPOSettings()
    assert settings.informative(outcomes) == [True] * 4 + [False] * 4
    advantages = [[target.advantage for target in episode] for episode in settings.targets(outcomes, None)]
    assert advantages[0] == pytest.approx([3**0.5])
    assert advantages[1] == pytest.approx([-(3**-0.5)] * 2)
    assert advantages[4:] == [[0], [0, 0], [0, 0], [0, 0]]


def test_an_outcome_summarises_a_trajectory():
    trajectory = Trajectory(0, observations=[Situation("", [], 0, step) for step in (0, 2)])
    for step in (1, 2, 3):
        trajectory.add_step(np.zeros(1), Status(success=step == 2, over=step == 3, truncated=step == 3))
    assert Outcome.of(trajectory, 4) == Outcome(4, (0, 1, 0), (0, 2), first_success=2, truncated=True)
