"""PushT, Aloha and Meta-World, judged by LeRobot's own code. They need the extra `gym`."""

import json
import sys
from contextlib import closing

import numpy as np
import pytest

from embodia import api, simulators
from embodia.rollout import loop
from embodia.tools.doctor import checks as doctor
from tests import plug_ins, support

pytestmark = pytest.mark.slow

SMALL = {"observation_width": 64, "observation_height": 48}


def write_act(folder):
    """LeRobot saves an untrained ACT, whose moves depend on both the picture and the state."""
    import torch
    from lerobot.configs import FeatureType, PolicyFeature
    from lerobot.policies import make_pre_post_processors
    from lerobot.policies.act.configuration_act import ACTConfig
    from lerobot.policies.act.modeling_act import ACTPolicy

    config = ACTConfig(
        input_features={
            "observation.image": PolicyFeature(FeatureType.VISUAL, (3, 96, 96)),
            "observation.state": PolicyFeature(FeatureType.STATE, (2,)),
        },
        output_features={"action": PolicyFeature(FeatureType.ACTION, (2,))},
        pretrained_backbone_weights=None,
        chunk_size=20,
        n_action_steps=20,
        dim_model=32,
        dim_feedforward=32,
        n_encoder_layers=1,
        use_vae=False,
        device="cpu",
    )
    places = {"mean": torch.full((2,), 256.0), "std": torch.full((2,), 100.0)}
    colours = {"mean": torch.full((3, 1, 1), 0.9), "std": torch.full((3, 1, 1), 0.1)}
    statistics = {"observation.image": colours, "observation.state": places, "action": places}
    torch.manual_seed(0)
    for part in (ACTPolicy(config), *make_pre_post_processors(config, dataset_stats=statistics)):
        part.save_pretrained(folder)
    return folder


# An untrained policy never covers 95% of the target, so the second case lowers that bar for both programs.
@pytest.mark.parametrize("coverage", [0.95, 0.05])
def test_push_t_gives_the_outcomes_and_rewards_of_lerobot_eval(coverage, tmp_path, monkeypatch):
    from gym_pusht.envs import PushTEnv
    from lerobot.scripts import lerobot_eval

    threshold = property(lambda _: coverage, lambda *_: None)
    monkeypatch.setattr(PushTEnv, "success_threshold", threshold, raising=False)
    policy = write_act(tmp_path / "act")
    flags = [f"--policy.path={policy}", "--env.type=pusht", f"--output_dir={tmp_path / 'theirs'}"]
    flags += ["--eval.n_episodes=6", "--eval.batch_size=1", "--eval.use_async_envs=false"]
    monkeypatch.setattr(sys, "argv", ["lerobot-eval", *flags])
    lerobot_eval.main()
    theirs = json.loads((tmp_path / "theirs/eval_info.json").read_text())["per_task"][0]["metrics"]

    played, collect = [], loop.collect
    monkeypatch.setattr(loop, "collect", lambda *a, **k: played.extend(done := collect(*a, **k)) or done)
    with plug_ins.in_this_process():
        keys = {"simulator.block": 1}  # a batch's size changes how sums are rounded
        api.evaluate(policy, suite="pusht", out=tmp_path / "ours", card="pusht", episodes=6, overrides=keys)
    rows = list(map(json.loads, (tmp_path / "ours/episodes.jsonl").read_text().splitlines()))
    assert [row["success"] for row in rows] == theirs["successes"]
    assert [sum(episode.rewards) for episode in played] == pytest.approx(theirs["sum_rewards"], rel=1e-4)
    assert [max(episode.rewards) for episode in played] == pytest.approx(theirs["max_rewards"], rel=1e-4)
    assert len(set(theirs["sum_rewards"])) >= 3
    assert set(theirs["successes"]) == ({False} if coverage == 0.95 else {False, True})


def lerobot_env(config):
    from lerobot.sim import LocalVectorEnv, SimSettings

    return closing(LocalVectorEnv(SimSettings(**config.sim_settings())))


@pytest.mark.parametrize(
    ("task", "type", "their_task", "camera"),
    [
        ("metaworld/push-v3", "metaworld", "push-v3", "observation.image"),
        ("gym_aloha/AlohaTransferCube-v0", "aloha", "AlohaTransferCube-v0", "observation.images.top"),
    ],
)
def test_the_same_actions_give_what_they_do_in_lerobot(task, type, their_task, camera):
    with closing(simulators.create(f"gym:{task}")) as simulator:
        from lerobot.envs import make_env_config

        with lerobot_env(make_env_config(type, task=their_task)) as theirs:
            theirs.reset(seed=7)
            scenes = simulator.start([7], "nominal")
            actions = np.random.default_rng(0).uniform(-1, 1, (3, *theirs.action_space.shape))
            for action in actions.astype(np.float32):
                expected, rewards, *_ = theirs.step(action)
                assert scenes.step([0], action)[0].reward == pytest.approx(rewards[0], rel=1e-5)
            (seen,) = scenes.observe([0])
            assert np.array_equal(seen.state, expected["observation.state"][0])
            assert np.array_equal(*seen.pictures.values(), expected[camera][0])
            assert tuple(scenes.instructions) == theirs.call("task_description")
            assert simulator.embodiment.fps == theirs.descriptor.fps
            assert simulator._environments[0].step_limit == theirs.descriptor.max_episode_steps


def test_every_task_of_meta_world_repeats_for_a_seed_whatever_came_before():
    def expert_run(environment, seed):
        environment.reset(seed)
        run = [environment.numbers["observation.environment_state"].tolist()]
        while True:
            status = environment.step(environment.env.expert_action())
            run.append((environment.numbers["observation.environment_state"].tolist(), status))
            if status.over:
                return run

    simulators.create("gym:metaworld/reach-v3")  # it chooses how MuJoCo renders
    import metaworld

    solved = 0
    for name in metaworld.ALL_V3_ENVIRONMENTS:
        with closing(simulators.create(f"gym:metaworld/{name}")) as simulator:
            (environment,) = simulator._open(1)
            first, other, again = (expert_run(environment, seed) for seed in (1, 2, 1))
        assert first == again and first[0] != other[0], name
        last_status = first[-1][1]
        assert last_status.truncated != last_status.success
        solved += last_status.success
    assert solved >= 45


def test_the_first_picture_shows_the_drawer_where_it_is():
    with closing(simulators.create("gym:metaworld/drawer-open-v3", {"kwargs": SMALL})) as simulator:
        scenes = simulator.start([1_000_005], "nominal")
        before = scenes.observe([0])[0].pictures["image"].astype(int)
        scenes.step([0], np.zeros((1, 4), np.float32))
        changed = np.abs(scenes.observe([0])[0].pictures["image"] - before).max(axis=2) > 30
    assert changed.mean() < 0.02  # the arm settles a little. In LeRobot's wrapper, 4% of the picture changes


def test_the_scenes_of_a_block_keep_their_own_pictures():
    def first_pictures(simulator, seeds):
        seen = simulator.start(seeds, "nominal").observe(range(len(seeds)))
        return [one.pictures["image"] for one in seen]

    one, two = (simulators.create("gym:metaworld/drawer-open-v3", {"kwargs": SMALL}) for _ in range(2))
    with closing(one), closing(two):
        together = first_pictures(one, [1, 2])
        assert np.array_equal(first_pictures(two, [2]), together[1:])
        one.close()
        assert np.array_equal(first_pictures(two, [1]), together[:1])
    assert together[0].shape == (48, 64, 3) and not np.array_equal(*together)


def test_an_integration_of_lerobot_runs_with_a_card():
    options = {"card": "metaworld", "kwargs": {"gym_kwargs": {"obs_type": "pixels_agent_pos"}}}
    with closing(simulators.create("gym:lerobot/metaworld/reach-v3", options)) as simulator:
        scenes = simulator.start([0], "nominal")
        assert scenes.observe([0])[0].pictures["image"].shape == (480, 480, 3)
        assert scenes.instructions == ["Reach a goal position"]


def test_doctor_starts_them():
    check = doctor.check("gym")
    assert check.status == "ok" and "Meta-World" in check.detail


def test_meta_world_goes_from_its_expert_to_a_policy_that_solves_most_scenes(tmp_path):
    printed = support.embodia_json("run", "metaworld", cwd=tmp_path)
    best = printed["ranking"][0]["scores"]["metaworld"]
    assert best["successes"] > 0.5 * best["episodes"]
    run = tmp_path / "runs/metaworld"
    untrained = json.loads((run / "eval/results.json").read_text())["scores"][0]
    assert untrained["step"] == 0 and untrained["successes"] < 0.2 * untrained["episodes"]

    keys = ["tasks=[gym:metaworld/drawer-open-v3]", "videos=0"]
    flags = ["--suite=metaworld", "--episodes=5", "--workers=1", *(f"--set={key}" for key in keys)]
    replayed = support.embodia_json("eval", "--replay", run / "ingest", "--out", tmp_path / "replay", *flags)
    assert replayed["scores"][0]["successes"] == 5
