"""Each built-in policy learns alike on one rank and on two, whose shares of the batch are 2 and 3."""

import pickle

import pytest
import torch

from embodia import checkpoints
from embodia.stages.reinforce import gpus
from tests import plug_ins, robots, support
from tests.on_policy.test_stage import on_droid
from tests.policies.lerobot import shrunken

pytestmark = pytest.mark.slow

# The limit ends each update after its second step. With overlap, the starting policy plays both rounds.
TWO_ROUNDS = {
    "steps": 4,
    "micro_batch": 2,
    "rollout": {"episodes": 8, "eval_episodes": 0, "overlap": True},
    "optimizer__eps": 1e-3,  # or Adam would blow up the rounding of gradients that are nearly 0
}
OBJECTIVE = {"noise": 0.3, "epochs": 9, "kl_limit": 1e-7, "anchor": "policy"}


def learn(file, name):
    if name == "pi05":
        shrunken.shrink_pi05(setattr)
    plug_ins.train_pickled(file)


def run_on(ranks, stage, folder, name):
    run = folder / f"{ranks}-ranks"
    run.mkdir()
    (folder / "job").write_bytes(pickle.dumps(stage.plan_job(run, gpus.Division(ranks))))
    support.on_ranks(ranks, learn, folder / "job", name)
    return run


def assert_same_update(runs):
    one, two = (support.tensors(checkpoints.of_run(run)[-1].trained) for run in runs)
    torch.testing.assert_close(one, two, rtol=0, atol=2e-6)
    for run in runs:
        assert support.metrics(run, "round") == [1, 2]
        kl = support.metrics(run, "kl")
        assert kl[::2] == pytest.approx([0, 0], abs=1e-8) and min(kl[1::2]) > 1e-7


def test_cosmos3_with_lora_guidance_and_grpo(toys, tmp_path, trained):
    objective = OBJECTIVE | {"type": "grpo", "group_size": 4}
    policy = {"policy__lora_rank": 2, "policy__guidance": 2, "policy__sampling_steps": 2}
    stage = on_droid(toys, tmp_path, trained, objective=objective, **policy, **TWO_ROUNDS)
    runs = [run_on(ranks, stage, tmp_path, "cosmos3") for ranks in (1, 2)]
    assert_same_update(runs)
    # Both measure the way from the start: one by the weights that the ranks kept, and one by the workers'.
    anchor_loss, rollout_kl = (support.metrics(runs[1], name)[2] for name in ("anchor_loss", "rollout_kl"))
    assert anchor_loss == pytest.approx(rollout_kl, rel=0.01) and anchor_loss > 1e-6


def test_in_bfloat16_the_ratio_starts_at_one(toys, tmp_path, trained):
    objective = OBJECTIVE | {"type": "ppo"}
    stage = on_droid(toys, tmp_path, trained, objective=objective, precision="bfloat16", **TWO_ROUNDS)
    run = run_on(2, stage, tmp_path, "cosmos3")
    assert support.metrics(run, "clip_fraction")[0] == 0
    assert support.metrics(run, "kl")[0] < 1e-3
    assert support.metrics(run, "gradient_norm")[0] > 0


def test_compiled_blocks_give_the_update_of_eager_ones(toys, tmp_path, trained, traced_only):
    keys = TWO_ROUNDS | {"objective": OBJECTIVE | {"type": "ppo"}, "policy__sampling_steps": 2}
    with plug_ins.in_this_process():
        runs = [
            on_droid(toys, tmp_path, trained, compile=compiled, **keys).run(tmp_path / str(compiled)).out
            for compiled in (False, True)
        ]
    assert traced_only["unique_graphs"]
    assert_same_update(runs)


def lerobot_stage(toys, folder, name, objective, **keys):
    data = robots.make_dataset(folder / "data", shrunken.ROBOT, 4, 10, (54, 96))
    config = getattr(shrunken, name)(folder)
    start = support.train(shrunken.job(folder / "start", [data], name, config, steps=1, precision="float32"))
    objective = OBJECTIVE | {"type": "ppo"} | objective
    stage = on_droid(toys, folder, start, objective=objective, recompute="all", **TWO_ROUNDS | keys)
    del stage.overrides["policy.sampling_steps"]
    return stage


@pytest.mark.parametrize("name", ["smolvla", "pi05"])
def test_lerobots_flow_policies_with_ppo(name, one_rank, toys, tmp_path, monkeypatch):
    shrunken.shrink_pi05(monkeypatch.setattr)
    stage = lerobot_stage(toys, tmp_path, name, {})
    assert_same_update([run_on(ranks, stage, tmp_path, name) for ranks in (1, 2)])


def test_pi05_in_bfloat16_with_its_demonstrations(one_rank, toys, tmp_path, monkeypatch):
    shrunken.shrink_pi05(monkeypatch.setattr)
    stage = lerobot_stage(toys, tmp_path, "pi05", {"anchor": "demonstrations"}, precision="bfloat16")
    run = run_on(2, stage, tmp_path, "pi05")
    assert support.metrics(run, "clip_fraction")[0] == 0
    assert min(support.metrics(run, "anchor_loss")) > 0
    assert min(support.metrics(run, "gradient_norm")) > 0
