"""RDT trains on two sharded ranks as it does on one, and also with every lever of a GPU run."""

import numpy as np
import pytest
import torch

from embodia import checkpoints
from embodia.checkpoints.resolve import resolve
from embodia.training.held_out import situation_at
from tests import support
from tests.policies.rdt import published

pytestmark = pytest.mark.slow
CURVES = ("loss", "gradient_norm", "held_out_loss", "action_error")


def test_two_ranks_train_as_one_does_also_in_bfloat16(theirs, droid, libero, tmp_path):
    def train(name, ranks, **keys):
        job = published.job(tmp_path / name, theirs, [droid, libero], steps=3, micro_batch=1, **keys)
        return support.train_on_ranks(job, ranks)

    one, two = train("one", 1), train("two", 2)
    assert support.events(two, "started")[0]["layout"]["shard"] == 2
    for curve in CURVES:
        np.testing.assert_allclose(support.metrics(two, curve), support.metrics(one, curve), rtol=1e-4)
    trained = [support.tensors(checkpoints.of_run(run)[-1].trained) for run in (one, two)]
    torch.testing.assert_close(*trained, atol=1e-4, rtol=0)

    rounded = train("rounded", 2, precision="bfloat16", recompute="all")
    for curve in CURVES:
        np.testing.assert_allclose(support.metrics(rounded, curve), support.metrics(one, curve), rtol=0.05)
    stored = support.tensors(checkpoints.of_run(rounded)[-1].trained)
    assert stored["model.blocks.0.ffn.fc1.weight"].dtype == torch.bfloat16
    assert stored["state_adaptor.0.weight"].dtype == torch.float32


def test_its_blocks_trace_whole_in_training_and_in_acting(one_rank, theirs, droid, tmp_path, traced_only):
    eager, compiled = (
        published.job(tmp_path / str(flag), theirs, [droid], compile=flag, recompute="cheap")
        for flag in (False, True)
    )
    losses = [support.trainer(job).step()["loss"] for job in (eager, compiled)]
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)
    in_training = traced_only["unique_graphs"]
    assert in_training

    [stored] = resolve(str(support.train(eager)))
    situations = list(map(situation_at, support.unsharded_policy(eager)[1][0].spread(2)))
    actions = [support.acting_policy(stored.checkpoint, flag).act(0, situations) for flag in (False, True)]
    np.testing.assert_allclose(*actions, atol=1e-5)
    assert traced_only["unique_graphs"] > in_training
