"""Neither the number of ranks nor their layout changes a result."""

import time

import numpy as np
import pytest
import torch

from embodia import checkpoints
from tests import support
from tests.training.gradients import assert_same_gradients, first_gradients

KEYS = {
    "batch": 5,  # so that shares are uneven
    "micro_batch": 2,
    "steps": 4,
    "data": {"held_out": 0.25},
    "held_out_windows": 3,
    "policy__modes": {"policy": 1, "video": 1},  # some ranks will not use the action heads
    "policy__prompt_cache_gib": 0,
}


def assert_same_run(run, expected):
    for name in ("loss", "gradient_norm", "lr"):
        np.testing.assert_allclose(
            support.metrics(run, name), support.metrics(expected, name), atol=1e-4, rtol=1e-5
        )
    for name in ("held_out_loss", "action_error"):
        np.testing.assert_allclose(
            support.metrics(run, name)[-1], support.metrics(expected, name)[-1], atol=1e-4
        )
    for part in ("policy/weights", "policy/ema"):
        ours, theirs = (support.tensors(checkpoints.of_run(r)[-1].path / part) for r in (run, expected))
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def make_job(models, droid, libero):
    return lambda run, **keys: support.job(run, models["edge"], [droid, libero], **KEYS | keys)


@pytest.fixture(scope="module")
def alone(make_job, tmp_path_factory):
    return support.train_on_ranks(make_job(tmp_path_factory.mktemp("alone")), 1)


@pytest.fixture(scope="module")
def exact_gradients(make_job, tmp_path_factory):
    job = make_job(tmp_path_factory.mktemp("exact"), steps=1)
    support.train_on_ranks(job, 1)
    return first_gradients(job)


def test_two_ranks_train_as_one(make_job, alone, tmp_path):
    assert_same_run(support.train_on_ranks(make_job(tmp_path), 2, weights="rank", gradients="rank"), alone)


@pytest.mark.parametrize(
    ("keys", "layout"),
    [
        pytest.param({"shard": 4}, {"weights": "nobody", "frozen_shard": 4}, id="four ranks"),
        pytest.param({"shard": 2}, {}, id="HSDP 2x2"),
        pytest.param(
            {"shard": 4, "sequence_parallel": 2, "micro_batch": 1, "recompute": "all"},
            {"weights": "node", "gradients": "node", "frozen_shard": 2},
            id="sequence parallel 2, held by nodes",
        ),
    ],
)
def test_two_nodes_of_two_ranks_train_as_one(make_job, alone, tmp_path, keys, layout):
    run = support.train_on_ranks(make_job(tmp_path, **keys), 4, per_node=2, **layout)
    assert_same_run(run, alone)
    (started,) = support.events(run, "started")
    assert started["layout"]["replicas"] == 4 // keys["shard"]


@pytest.mark.slow
@pytest.mark.parametrize("recompute", ["none", "cheap"])
def test_compiled_sequence_parallelism(make_job, alone, tmp_path, recompute):
    job = make_job(tmp_path, sequence_parallel=2, compile=True, recompute=recompute, steps=1)
    run = support.train_on_ranks(job, 2)
    for name in ("loss", "gradient_norm"):
        np.testing.assert_allclose(support.metrics(run, name), support.metrics(alone, name)[:1], rtol=1e-5)


def test_a_run_killed_on_four_ranks_resumes_on_two(make_job, alone, tmp_path):
    with support.started_ranks(4, support.train, make_job(tmp_path, save_every=1, steps=100)) as (ranks, _):
        while not checkpoints.folders(tmp_path):
            assert ranks[0].is_alive()
            time.sleep(0.01)
    assert_same_run(support.train_on_ranks(make_job(tmp_path), 2), alone)
    assert [(start["ranks"], start["step"] > 0) for start in support.events(tmp_path, "started")] == [
        (4, False),
        (2, True),
    ]


@pytest.mark.parametrize("shard", [2, 4])
def test_compressed_gradients_stay_near_the_exact_ones(make_job, alone, exact_gradients, tmp_path, shard):
    job = make_job(tmp_path, shard=shard, compress_gradients=True, steps=2, save_every=1)
    norms = support.metrics(support.train_on_ranks(job, 4, per_node=2), "gradient_norm")
    np.testing.assert_allclose(norms, support.metrics(alone, "gradient_norm")[:2], rtol=0.01)
    assert norms[0] != pytest.approx(support.metrics(alone, "gradient_norm")[0], rel=1e-6)

    # Each 256 values share a scale, so a shorter tensor may be rounded in the steps of a larger neighbour.
    gradients = first_gradients(job)
    largest_step = max(exact.abs().max().item() for exact in exact_gradients.values()) / 127
    torch.testing.assert_close(gradients, exact_gradients, atol=2 * largest_step, rtol=0)
    long_ones = {name: exact for name, exact in exact_gradients.items() if exact.numel() >= 256}
    assert_same_gradients({name: gradients[name] for name in long_ones}, long_ones, tolerance=0.1)


def test_a_run_resumes_on_another_number_of_ranks(make_job, alone, tmp_path):
    """On five ranks, the last holds none of the 16 rows of a head's norm."""
    support.train_on_ranks(make_job(tmp_path, steps=2), 5)
    assert_same_run(support.train_on_ranks(make_job(tmp_path), 2), alone)


@pytest.mark.slow
def test_lora_in_bf16_with_kept_prompts_on_two_ranks(make_job, tmp_path):
    keys = {"policy__lora_rank": 4, "precision": "bfloat16", "policy__prompt_cache_gib": 1, "steps": 2}
    one, two = (support.train_on_ranks(make_job(tmp_path / str(n), **keys), n) for n in (1, 2))
    np.testing.assert_allclose(support.metrics(two), support.metrics(one), rtol=0.01)


def bytes_gathered_in_a_step(job):
    from benchmarks import tracing

    trainer = support.trainer(job)
    trainer.step()
    with tracing.Collectives(per_node=1) as collectives:
        trainer.work()
    trained = sum(parameter.numel() for parameter in trainer.optimizer.parameters.values())
    return sum(size for name, size in collectives.payload.items() if "gather" in name), 4 * trained


def test_lora_gathers_no_frozen_weights_where_they_fit_and_trains_the_same_where_not(make_job, tmp_path):
    keys = {"policy__lora_rank": 2, "steps": 2, "batch": 4}
    gathered, trained = support.on_ranks(2, bytes_gathered_in_a_step, make_job(tmp_path / "traced", **keys))
    assert trained <= gathered < 1.05 * trained  # some blocks are gathered again for backward
    whole = support.train_on_ranks(make_job(tmp_path / "whole", **keys), 2)
    sharded = support.train_on_ranks(
        make_job(tmp_path / "cut", **keys), 2, whole_frozen=False, frozen_shard=2
    )
    assert_same_run(whole, sharded)


def share_of_gradients_that_bf16_holds_exactly(job):
    from embodia.platform.tensors import local

    trainer, found = support.trainer(job), []
    trainer.optimizer.step = lambda _: found.extend(
        local(p.grad) for p in trainer.optimizer.parameters.values()
    )
    trainer.work()
    values = torch.cat([gradient.flatten() for gradient in found])
    return (values == values.bfloat16())[values != 0].float().mean().item()


def test_fp32_gradient_sums_are_not_rounded_to_bf16(make_job, tmp_path):
    keys = {"precision": "bfloat16", "batch": 4, "policy__modes": {"policy": 1}}
    rounded, exact = (
        support.on_ranks(
            2, share_of_gradients_that_bf16_holds_exactly, make_job(tmp_path, fp32_gradient_sums=on, **keys)
        )
        for on in (False, True)
    )
    assert rounded == 1 and exact < 0.8
