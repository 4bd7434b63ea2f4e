import shutil

import numpy as np
import pytest
import torch

from embodia import checkpoints
from embodia.errors import InputError
from embodia.policies.cosmos3.policy import Cosmos3Policy
from embodia.stages.export import Export
from tests import support


@pytest.fixture
def poison(monkeypatch):
    """Makes the loss of some passes NaN."""
    loss, passes = Cosmos3Policy.loss, []

    def poisoned(self, encoded):
        factor = torch.nan if passes and passes.pop(0) else 1
        return {name: values * factor for name, values in loss(self, encoded).items()}

    monkeypatch.setattr(Cosmos3Policy, "loss", poisoned)
    return passes.extend


def test_a_step_that_is_not_finite_is_skipped_and_a_resumed_run_agrees(
    one_rank, models, droid, tmp_path, poison
):
    poison([False, True])
    run = support.train(support.job(tmp_path / "whole", models["qwen"], [droid], steps=4, save_every=2))
    assert [loss is None for loss in support.metrics(run)] == [False, True, False, False]
    resumed = shutil.copytree(run, tmp_path / "resumed", ignore=shutil.ignore_patterns("step-00000004"))
    support.train(support.job(resumed, models["qwen"], [droid], steps=4, policy__prompt_cache_gib=0))
    np.testing.assert_allclose(support.metrics(resumed)[2:], support.metrics(run)[2:], atol=1e-4)


def test_a_run_of_nothing_else_is_refused(one_rank, models, droid, tmp_path, poison):
    poison([True] * 3)
    with pytest.raises(InputError, match="diverged"):
        support.train(support.job(tmp_path, models["qwen"], [droid], steps=3))


def test_a_full_fine_tune_outlives_its_parent_and_its_export_starts_the_next(trained, droid, tmp_path):
    parent = shutil.copytree(trained, tmp_path / "parent")
    child = support.train(support.job(tmp_path / "child", parent, [droid], steps=1))
    shutil.rmtree(parent)
    job = support.job(tmp_path / "next", Export(child, to="diffusers").run(tmp_path / "export").out, [droid])
    heads = support.tensors(checkpoints.find(child)[-1].trained)["action_proj_out.fc.weight"]
    assert torch.equal(support.unsharded_policy(job)[0].generator.action_proj_out.fc.weight, heads)
