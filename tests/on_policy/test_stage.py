"""Whole runs of reinforcement learning, in which the first rank plays the episodes itself."""

import json
import pickle
from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import pytest
import torch
import yaml

from embodia import checkpoints
from embodia.checkpoints.policy_ref import PlannedPolicy
from embodia.errors import InputError
from embodia.platform import tracking
from embodia.stages.evaluate import Evaluate
from embodia.stages.reinforce import Reinforce, gpus
from embodia.training.on_policy.collector import Collector
from tests import plug_ins, robots, support


@pytest.fixture(autouse=True)
def _without_a_cluster(one_rank):
    with plug_ins.in_this_process():
        yield


def stage(toys, suite, model=None, **keys):
    """In `keys`, __ stands for a dot."""
    overrides = {key.replace("__", "."): value for key, value in keys.items()}
    return Reinforce(
        toys / "recipe.yaml", model or toys / "model", suite, rollout_workers=0, overrides=overrides
    )


def on_droid(toys, folder, model, **keys):
    (folder / "luck.yaml").write_text(yaml.safe_dump({"tasks": ["luck:any"], "episodes": 6}))
    small = {"objective__reward": "success", "objective__noise": 0.3, "rollout": {"episodes": 6}}
    small |= {"optimizer__lr": 1e-4, "policy__sampling_steps": 1, "batch": 5, "steps": 2}
    return stage(toys, folder / "luck.yaml", model, **small | keys)


def played_seeds(folder):
    return [json.loads(line)["seeds"] for line in (folder / "blocks.jsonl").read_text().splitlines()]


def test_a_run_is_evaluated_on_other_seeds_and_reports_to_mlflow(toys, suite, tmp_path, monkeypatch):
    run = mock.MagicMock()
    logged = []
    run.log_metrics.side_effect = logged.extend
    monkeypatch.setattr(tracking, "run", lambda *_: nullcontext(run))
    result = stage(toys, suite, save_every=6).run(tmp_path / "run")

    seeds = played_seeds(tmp_path)
    evaluation = list(range(1_000_000, 1_000_010))
    assert seeds.count(evaluation) == 3
    trained_on = [seed for block in seeds if block != evaluation for seed in block]
    assert min(trained_on) > 2_000_000 and len(set(trained_on)) == len(trained_on)
    assert [step for step, values in logged if "eval_success" in values] == [0, 6, 12]
    names = {"success", "kl", "clip_fraction", "value_error", "learner_wait_share", "rollout_wait_share"}
    assert names <= {name for _, values in logged for name in values}
    assert result.summary["episodes"] == 8 * len(support.metrics(result.out, "round"))
    assert stage(toys, suite, save_every=6).run(result.out).reused


@pytest.mark.parametrize(("overlap", "updates_behind"), [(True, [0, 0, 1, 2, 3]), (False, [0, 1, 2, 3])])
def test_rollouts_are_at_most_one_version_behind(toys, suite, tmp_path, monkeypatch, overlap, updates_behind):
    versions = []
    order_round = Collector.order_round

    def noting(self, number, weights):
        versions.append(int(weights.version.split()[-1]))
        return order_round(self, number, weights)

    monkeypatch.setattr(Collector, "order_round", noting)
    keys = {"rollout__overlap": overlap, "rollout__eval_episodes": 0, "objective__epochs": 1, "batch": 100}
    run = stage(toys, suite, steps=4, **keys).run(tmp_path / "run").out
    assert versions == updates_behind  # each update has one step
    # The learner's own means differ from a worker's only if its weights are newer.
    is_stale = [kl > 1e-6 for kl in support.metrics(run, "rollout_kl")]
    assert is_stale == [False, overlap, overlap, overlap]
    assert len(played_seeds(tmp_path)) == 4  # the rank plays no round that it will not learn from


def test_a_minibatch_above_the_kl_limit_ends_its_update(toys, suite, tmp_path):
    run = stage(toys, suite, objective__kl_limit=1e-6, objective__epochs=9, steps=6).run(tmp_path / "run").out
    assert support.metrics(run, "round") == [1, 2, 3]  # the first step of each has a KL of 0


def test_the_user_is_told_what_the_workers_wait_for(toys, suite, tmp_path, monkeypatch, capsys):
    waiting = iter(["The GPU is gone."])
    monkeypatch.setattr("embodia.platform.cluster.background.InThisProcess.notices", lambda _: waiting)
    stage(toys, suite, steps=1, rollout={"episodes": 1, "eval_episodes": 0}).run(tmp_path / "run")
    assert "No episodes are being played. The GPU is gone." in capsys.readouterr().err


def test_a_resumed_run_plays_new_scenes_and_keeps_what_decides_the_result(toys, suite, tmp_path):
    keys = {"rollout__overlap": False, "rollout__eval_episodes": 0}
    stage(toys, suite, steps=2, **keys).run(tmp_path / "run")
    result = stage(toys, suite, steps=4, **keys).run(tmp_path / "run")
    assert support.metrics(result.out, "episodes") == [8, 16]
    first, second = played_seeds(tmp_path)
    assert not set(first) & set(second)
    with pytest.raises(InputError, match=r"objective\.noise"):
        stage(toys, suite, objective__noise=0.1, **keys).run(result.out)


def test_no_success_is_told_once_and_grpo_still_ends(toys, suite, tmp_path, capsys):
    objective = {"type": "grpo", "group_size": 2, "noise": 1e-6}
    keys = {"objective": objective, "rollout": {"episodes": 2, "eval_episodes": 0}, "steps": 2}
    run = stage(toys, suite, **keys).run(tmp_path / "run").out
    assert support.metrics(run, "success") == [0, 0]
    assert capsys.readouterr().err.count("None of the first 2 episodes succeeded") == 1
    assert all(first == second for first, second in played_seeds(tmp_path))


@pytest.mark.parametrize(("reward", "in_suite"), [("success", False), ("simulator", True)])
def test_a_success_ends_an_episode_only_if_nothing_more_can_be_earned(
    toys, suite, tmp_path, reward, in_suite
):
    given = stage(toys, suite, objective__reward=reward)
    job = replace(given, suite_overrides={"end_at_success": in_suite}).plan_job(tmp_path, gpus.Division(1))
    assert job.rollouts.settings.end_at_success == (reward == "success")


def test_tasks_for_two_robots_of_a_policy_are_refused(toys, suite):
    start = stage(toys, suite).start
    two_robots = PlannedPolicy("both", start.spec.kind, {"point": start.embodiments[0], "arm": robots.DROID})
    tasks = {"tasks": ["watched:target", "luck:any"]}
    with pytest.raises(InputError, match="watched:target and luck:any need different robots of both"):
        replace(stage(toys, suite, two_robots), suite_overrides=tasks).check()


@pytest.mark.parametrize("objective", ["ppo", {"noise": 0.1}, {"type": "imitation"}])
def test_an_objective_without_rewards_is_told_the_choices(toys, suite, tmp_path, objective):
    keys = yaml.safe_load((toys / "recipe.yaml").read_text()) | {"objective": objective}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(keys))
    with pytest.raises(InputError, match="objective: give a section whose `type` is ppo or grpo"):
        stage(tmp_path, suite, toys / "model").check()


def test_bad_input_is_refused(toys, suite, tmp_path, trained):
    with pytest.raises(InputError, match="latency_4steps"):
        replace(stage(toys, suite), suite_overrides={"variations": ["latency_4steps"]}).check()
    with pytest.raises(InputError, match="does not fit watched:target"):
        stage(toys, suite, trained).check()
    with pytest.raises(InputError, match="does not say which demonstrations"):
        stage(toys, suite, objective__anchor="demonstrations").check()
    with pytest.raises(InputError, match=r"multiple of `objective\.group_size`"):
        stage(toys, suite, objective={"type": "grpo", "group_size": 3}).check()
    keys = {"objective__reward": "simulator", "rollout": {"episodes": 1, "eval_episodes": 0}}
    with pytest.raises(InputError, match="luck:any gives no rewards"):
        on_droid(toys, tmp_path, trained, **keys).run(tmp_path / "run")


@pytest.mark.slow
def test_ppo_learns_to_reach(toys, suite, tmp_path):
    keys = {"steps": 600, "batch": 100, "rollout": {"episodes": 40}}
    summary = stage(toys, suite, **keys).run(tmp_path / "run").summary
    assert summary["success_before"] <= 0.2 and summary["success_after"] >= 0.7


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{"objective__anchor": "demonstrations"}, {"policy__lora_rank": 2}])
def test_a_checkpoint_scores_in_eval_as_it_did_in_its_run(toys, tmp_path, trained, keys):
    result = on_droid(toys, tmp_path, trained, optimizer__lr=3e-3, **keys).run(tmp_path / "run")
    scored = Evaluate([str(result.out)], tmp_path / "luck.yaml", overrides={"videos": 0}).run(
        tmp_path / "eval"
    )
    [score] = scored.summary["scores"]
    assert score["successes"] / 6 == result.summary["success_after"]
    training = checkpoints.of_run(result.out)[-1].manifest.training
    assert training.parent.identity == checkpoints.of_run(trained)[-1].identity
    assert training.suite["tasks"] == ["luck:any"]


@pytest.mark.slow
def test_one_and_two_ranks_give_the_same_update(toys, tmp_path, trained):
    # Adam would blow up the rounding of gradients that are nearly 0.
    keys = {"steps": 4, "optimizer__eps": 1e-3, "objective__kl_limit": 100}
    for ranks in (1, 2):
        (tmp_path / str(ranks)).mkdir()
        job = on_droid(toys, tmp_path, trained, **keys).plan_job(tmp_path / str(ranks), gpus.Division(ranks))
        (tmp_path / "job").write_bytes(pickle.dumps(job))
        support.on_ranks(ranks, plug_ins.train_pickled, tmp_path / "job")
    one, two = (support.tensors(checkpoints.of_run(tmp_path / name)[-1].trained) for name in "12")
    start = support.tensors(checkpoints.of_run(trained)[-1].trained)
    assert max((one[name] - start[name]).abs().max() for name in one) > 1e-4
    torch.testing.assert_close(one, two, rtol=0, atol=1e-6)
    assert support.metrics(tmp_path / "1", "kl") == pytest.approx(support.metrics(tmp_path / "2", "kl"), 0.01)
