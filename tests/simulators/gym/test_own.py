"""A user's own Gymnasium environments, which need nothing but Gymnasium."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import yaml

from embodia import simulators
from embodia.checkpoints import loading
from embodia.errors import InputError
from embodia.rollout import collect
from embodia.stages.evaluate import Evaluate, eval_policies
from tests import plug_ins
from tests.simulators.gym import envs
from tests.simulators.gym.envs import CARD, LIMIT

TASK = f"gym:{envs.__name__}:Point-v0"
GOAL, PLACE = CARD["state"][0], CARD["action"][0]


def goal_of(seed):
    """Gymnasium seeds its generator as NumPy does."""
    return np.random.default_rng(seed).uniform(0.2, 0.9, 2).astype(np.float32)


def create(task=TASK, card=(), **options):
    return simulators.create(task, {"card": CARD | dict(card), **options})


def to_the_goal(situations):
    return [situation.history[-1].state[None] for situation in situations]


def play(simulator, act, seeds=(3,)):
    return collect(simulator.start(seeds, "nominal"), act, keep_observations=True)


def test_a_seed_gives_its_scene_in_any_block_and_only_what_is_observed_is_rendered():
    simulator = create()
    simulator.start([9, 8], "nominal").step([0, 1], np.ones((2, 2), np.float32))
    scenes = simulator.start([4, 9], "nominal")
    assert np.array_equal([seen.state for seen in scenes.observe([1, 0])], [goal_of(9), goal_of(4)])
    scenes.step([0], np.zeros((1, 2), np.float32))
    assert [one.attribute("renders") for one in simulator._environments] == [1, 1]


def test_the_global_generator_is_seeded_too():
    (seen,) = create(kwargs={"draws": "global"}).start([5], "nominal").observe([0])
    assert np.allclose(seen.state, np.random.RandomState(5).uniform(0.2, 0.9, 2))


@pytest.mark.parametrize(
    ("places", "options", "steps", "truncated"),
    [
        ([0] * 20, {}, LIMIT, True),
        ([0] * 20, {"steps": 9}, 9, True),
        ([0, 2], {}, 2, False),
        ([0] * (LIMIT - 1) + [2], {}, LIMIT, False),
        ([0] * 20, {"task": "gym:EndlessPoint-v0", "kwargs": {"stops_at": 4}}, 4, True),
    ],
)
def test_an_ending_is_told_from_a_time_limit_and_rewards_are_kept(places, options, steps, truncated):
    actions = np.repeat(np.float32(places)[:, None], 2, axis=1)
    (episode,) = play(create(**options), lambda _: [actions])
    assert (len(episode.actions), episode.truncated, episode.first_success) == (steps, truncated, None)
    assert np.allclose(episode.rewards, -np.linalg.norm(actions[:steps] - goal_of(3), axis=1))


@pytest.mark.parametrize(
    ("flag", "card"), [("is_success", {}), ("success", {}), ("won", {"success": {"source": "info.won"}})]
)
def test_success_is_read_from_info(flag, card):
    assert play(create(card=card, kwargs={"flag": flag}), to_the_goal)[0].first_success == 1


def test_a_card_picks_from_nested_observations_reorders_the_action_and_treats_pictures():
    card = {
        "cameras": [
            {"name": "top", "source": "observation.images.top", "flip": "vertical", "colour": "bgr"},
            {"name": "wrist", "source": "observation.images.wrist"},
        ],
        "state": [GOAL | {"source": "observation.task.goal", "start": 0}, GOAL | {"start": 0}],
        "action": [PLACE | {"name": "y", "start": 1, "size": 1}, PLACE | {"name": "x", "size": 1}],
    }
    scenes = create(card=card, kwargs={"nested": True}).start([3], "nominal")
    (before,) = scenes.observe([0])
    scenes.step([0], np.float32([[0.5, 0.25]]))
    assert before.state.tolist() == [*goal_of(3), 0, 0]
    assert scenes.observe([0])[0].state.tolist() == [*goal_of(3), 0.25, 0.5]
    assert before.pictures["top"][-1, 0].tolist() == [0, 0, 255]
    assert before.pictures["wrist"].shape == (16, 24, 3) and before.pictures["wrist"][0, 5, 0] == 255


@pytest.mark.parametrize(("nested", "cameras", "state"), [(False, ["image"], 4), (True, ["top", "wrist"], 2)])
def test_without_a_card_the_message_shows_one_that_works(nested, cameras, state, tmp_path):
    options = {"kwargs": {"nested": nested}}
    with pytest.raises(InputError, match="needs a card") as refusal:
        _ = simulators.create(TASK, options).embodiment
    (tmp_path / "card.yaml").write_text(str(refusal.value).partition("\n\n")[2])
    robot = simulators.create(TASK, options | {"card": str(tmp_path / "card.yaml")}).embodiment
    assert ([camera.name for camera in robot.cameras], robot.fps) == (cameras, 20)
    assert (robot.state[0].size, robot.action[0].size) == (state, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"card": {"state": [GOAL | {"size": 3}]}}, r"(?s)a row, and the card needs 5.*\nfps: 20"),
        ({"card": {"state": [GOAL | {"source": "observation.stat"}]}}, "Did you mean 'observation.state'"),
        ({"card": {"cameras": [{"name": "a", "source": "pixels"}]}}, "no picture 'pixels'.*image"),
        ({"card": {"action": [PLACE | {"size": 1}]}}, "its action has 2 values"),
        ({"card": {"action": [GOAL]}}, "must have the source 'action'"),
        ({"kwargs": {"flag": "won"}}, "does not report 'next.success'.*info.won"),
        ({"kwargs": {"draws": "fresh"}}, "two different scenes for one seed"),
        ({"kwargs": {"colour": "red"}}, "cannot be made.*'colour'"),
        ({"task": "gym:EndlessPoint-v0"}, "no time limit.*simulator.steps"),
        ({"task": "gym:CartPole-v1"}, r"actions of gym:CartPole-v1 are Discrete\(2\)"),
        ({"task": "gym:Point-v1"}, "Did you mean 'Point-v0'.*gym:MODULE:ID"),
        ({"task": "gym:PushT-v0"}, "Did you mean 'gym_pusht/PushT-v0'"),
        ({"task": "gym:gym_nowhere/Lift-v0"}, "gym_nowhere cannot be imported"),
        ({"task": "gym:no_such_module:Point-v0"}, "no_such_module cannot be imported.*PYTHONPATH"),
        ({"task": "gym:lerobot/nowhere/task"}, "LeRobot has no simulator 'nowhere'"),
    ],
)
def test_what_cannot_be_scored_is_refused_before_any_episode(options, message):
    with pytest.raises(InputError, match=message):
        _ = create(**options).embodiment


def test_a_rate_that_the_environment_denies_is_pointed_out(capsys):
    assert create(card={"fps": 30}).embodiment.fps == 30
    assert "The card says 30 Hz" in capsys.readouterr().err


def test_an_environment_without_an_expert_is_not_recorded():
    with pytest.raises(InputError, match="no scripted expert"):
        create().check_expert()


HUB_CODE = f"""
import pathlib, gymnasium, {envs.__name__}
pathlib.Path(__file__).with_name("ran").touch()

def make_env(n_envs, use_async_envs, suites=False):
    def vector(steps):
        def make():
            env = gymnasium.make("Point-v0", render_mode="rgb_array", max_episode_steps=steps)
            env.unwrapped.task_description = f"Arrive in {{steps}} steps"
            return env
        return gymnasium.vector.SyncVectorEnv([make] * n_envs)
    return {{"near": {{0: vector(2), 1: vector(3)}}}} if suites else vector(5)
"""


def test_a_hubs_code_runs_only_when_it_is_trusted(tmp_path):
    (tmp_path / "env.py").write_text(HUB_CODE)
    task = f"gym:envhub/{tmp_path}"
    with pytest.raises(InputError, match=r"simulator\.trust_remote_code=true"):
        create(task)
    assert not (tmp_path / "ran").exists()
    (episode,) = play(create(task, trust_remote_code=True), to_the_goal)
    assert (episode.first_success, len(episode.actions)) == (1, 5)

    several = {"trust_remote_code": True, "kwargs": {"suites": True}}
    with pytest.raises(InputError, match="#near/0, #near/1"):
        _ = create(task, **several).embodiment
    assert create(f"{task}#near/1", **several).start([0], "nominal").instructions == ["Arrive in 3 steps"]


def test_an_evaluation_is_filmed_extended_and_not_mixed_with_another_card(tmp_path, monkeypatch):
    def act(robot, situations):
        """It solves the scenes whose goal lies to the right."""
        return np.array([goal * (goal[0, 0] > 0.5) for goal in to_the_goal(situations)])

    robots = {0: create().embodiment}
    policy = SimpleNamespace(name="right", identity="right", step=1, past=0, embodiments=robots, act=act)
    monkeypatch.setattr(eval_policies, "resolve", lambda name, **_: [policy])
    monkeypatch.setattr(loading.PolicyCache, "load", lambda _, policy: policy)
    card, suite = tmp_path / "card.yaml", tmp_path / "suite.yaml"
    suite.write_text(json.dumps({"tasks": [TASK], "seed": 0, "simulator": {"card": str(card)}}))

    def evaluate(episodes, **changes):
        card.write_text(yaml.safe_dump(CARD | changes))
        with plug_ins.in_this_process():
            return Evaluate(["right"], suite, overrides={"episodes": episodes}).run(tmp_path / "out")

    for episodes in (5, 10):
        expected = sum(goal_of(seed)[0] > 0.5 for seed in range(episodes))
        assert 0 < evaluate(episodes).summary["scores"][0]["successes"] == expected < episodes
    assert len(list(tmp_path.glob("out/videos/*/*.mp4"))) == 2
    with pytest.raises(InputError, match="back end gymnasium with card"):
        evaluate(15, state=[GOAL | {"start": 0}])
    with pytest.raises(InputError, match=r"does not fit .* the robot is point against arm"):
        evaluate(15, robot="arm")
