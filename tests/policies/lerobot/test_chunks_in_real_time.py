"""LeRobot's policies give their whole chunks, and follow a previous one by their own real-time chunking."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from embodia.errors import InputError
from embodia.policies import chunks, inference
from tests.policies.lerobot import shrunken

PREVIOUS = np.random.default_rng(0).uniform(0.4, 0.6, (3, 8)).astype(np.float32)


def acting(spec, **values):
    policy = inference.with_values(spec, values).build(torch.float32)
    policy.load_for_acting(torch.device("cpu"), None, compiled=False)
    return policy


def test_diffusion_gives_the_actions_that_it_would_cut_off_and_ignores_a_previous_chunk(data, tmp_path):
    spec = shrunken.job(tmp_path, [data], "diffusion", shrunken.DIFFUSION | {"n_action_steps": 1}).spec
    policy = acting(spec)
    situation = shrunken.situation(1, past=1)
    whole = chunks.whole_chunks(policy, 0, [replace(situation, previous_actions=PREVIOUS, delay=1)])
    assert whole.shape[1] == chunks.chunk_length(policy) == 3  # its horizon of 4 starts a step ago
    assert np.array_equal(policy.act(0, [situation]), whole[:, :1])
    with pytest.raises(InputError, match="diffusion has no real-time chunking"):
        acting(spec, real_time_chunking="guided")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["smolvla", "pi05", "groot"])
def test_a_flow_policy_follows_the_previous_chunk(name, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if name == "pi05":
        shrunken.shrink_pi05(monkeypatch.setattr)
    keys = {"smolvla": {"num_steps": 10}, "pi05": {"rtc_training_max_delay": 2}, "groot": {}}[name]
    spec = shrunken.job(tmp_path / "run", [data], name, getattr(shrunken, name)(tmp_path) | keys).spec
    plain = shrunken.situation(1)
    situations = [replace(plain, previous_actions=PREVIOUS, delay=2), plain]
    joined, free = chunks.whole_chunks(acting(spec), 0, situations)
    off = chunks.whole_chunks(acting(spec, real_time_chunking="none"), 0, situations)
    np.testing.assert_allclose(off, [free, free], atol=0.05)
    assert len(joined) == 4
    assert np.abs(joined[:2] - PREVIOUS[:2]).mean() < 0.2 * np.abs(free[:2] - PREVIOUS[:2]).mean()
