"""Each policy takes steps on two ranks, and what they save acts in LeRobot as it does here."""

import contextlib
import os

import numpy as np
import pytest
import torch

from embodia import checkpoints
from embodia.checkpoints import loading
from embodia.checkpoints.resolve import resolve
from embodia.stages.export import Export
from tests import support
from tests.policies.lerobot import shrunken

pytestmark = pytest.mark.slow


def train(job, folder):
    from embodia.training import loop

    os.chdir(folder)
    if job.recipe.policy.name == "pi05":
        shrunken.shrink_pi05(setattr)
    loop.train(job)


@pytest.mark.parametrize("name", ["diffusion", "smolvla", "pi05", "groot"])
def test_two_ranks_train_it_in_bfloat16_with_recomputation(name, data, tmp_path, monkeypatch):
    if name == "pi05":
        shrunken.shrink_pi05(monkeypatch.setattr)
    config = shrunken.DIFFUSION if name == "diffusion" else getattr(shrunken, name)(tmp_path)
    with contextlib.chdir(tmp_path):
        job = shrunken.job(tmp_path / "run", [data], name, config, precision="bfloat16", recompute="all")
    assert len(job.workload.trained.blocks) > 3
    support.on_ranks(2, train, job, tmp_path)
    assert support.events(job.run, "started")[0]["layout"]["shard"] == 2
    for curve in ("loss", "gradient_norm", "held_out_loss", "action_error"):
        assert np.isfinite(values := support.metrics(job.run, curve)).all() and len(values) == 2

    before, after = support.tensors(job.run / "base"), support.tensors(checkpoints.of_run(job.run)[0].trained)
    moved = [not torch.equal(before[key].float(), after[key]) for key in after if key in before]
    assert np.mean(moved) > 0.5

    monkeypatch.chdir(tmp_path)
    [stored], holder = resolve(str(job.run)), loading.PolicyCache()
    situations = [shrunken.situation(seed, stored.past) for seed in (1, 2)]
    actions = holder.load(stored).act(0, situations)
    assert actions.shape == (2, 3, 8)
    assert holder.load(stored).act(0, situations[1:])[0] == pytest.approx(actions[1], abs=0.05)
    [exported] = resolve(str(Export(job.run).run(tmp_path / "export").out))
    assert np.array_equal(holder.load(exported).act(0, situations), actions)


def test_two_ranks_train_act_as_one_does(data, tmp_path):
    """Without noise or padding, whose draws and weights depend on how a batch is split."""
    config = shrunken.ACT | {"dropout": 0, "use_vae": False, "chunk_size": 1, "n_action_steps": 1}
    runs = [
        support.train_on_ranks(shrunken.job(tmp_path / str(n), [data], "act", config, steps=3), n)
        for n in (1, 2)
    ]
    for curve in ("loss", "gradient_norm", "held_out_loss", "action_error"):
        np.testing.assert_allclose(*(support.metrics(run, curve) for run in runs), rtol=1e-3)
