"""The number of ranks changes nothing."""

import numpy as np
import pytest
import torch

from embodia import checkpoints
from tests import support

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


def test_two_ranks_train_as_one(make_job, alone, tmp_path):
    assert_same_run(support.train_on_ranks(make_job(tmp_path), 2), alone)


def test_a_run_resumes_on_another_number_of_ranks(make_job, alone, tmp_path):
    """On five ranks, the last holds none of the 16 rows of a head's norm."""
    support.train_on_ranks(make_job(tmp_path, steps=2), 5)
    assert_same_run(support.train_on_ranks(make_job(tmp_path), 2), alone)


def test_lora_in_bf16_with_kept_prompts_on_two_ranks(make_job, tmp_path):
    keys = {"policy__lora_rank": 4, "precision": "bfloat16", "policy__prompt_cache_gib": 1, "steps": 2}
    one, two = (support.train_on_ranks(make_job(tmp_path / str(n), **keys), n) for n in (1, 2))
    np.testing.assert_allclose(support.metrics(two), support.metrics(one), rtol=0.01)
