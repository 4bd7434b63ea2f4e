"""Where actions never attend to future frames, leaving those frames out changes no action."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from embodia.checkpoints.resolve import resolve
from embodia.errors import InputError
from embodia.policies.cosmos3 import cost
from embodia.policies.cosmos3.model import attention
from embodia.policies.cosmos3.model.architecture import PUBLISHED
from embodia.stages.export import Export
from tests import flash, support
from tests.policies.cosmos3.acting_policies import policy, situation

KERNELS = {"padded": nullcontext, "ragged": flash.kernels}
SITUATIONS = [situation(1), situation(2, previous_actions=np.ones((5, 8), np.float32), delay=2)]


def tokens_per_pass(acting):
    counts = set()
    acting.generator.layers[0].register_forward_pre_hook(lambda _, given: counts.add(len(given[0])))
    acting.act(0, SITUATIONS[:1])
    return counts


@pytest.mark.parametrize(
    ("keys", "frames"),
    [
        ({}, 3),
        ({"action_only": True}, 1),
        ({"actions_see_future": False}, 1),
        ({"actions_see_future": False, "action_only": False}, 3),
    ],
)
def test_it_is_on_by_default_only_for_weights_that_were_trained_for_it(models, keys, frames):
    """A picture of 48 x 48 has four patches, and the rows are the state and eight actions."""
    assert tokens_per_pass(policy(models["qwen"], **keys)) == {4 * frames + 9}


@pytest.mark.parametrize(("backbone", "kernel"), [("qwen", "padded"), ("edge", "ragged")])
def test_it_gives_the_actions_of_the_joint_sampler(models, backbone, kernel):
    def actions(**keys):
        return policy(models[backbone], guidance=3, guide_above=900, **keys).act(0, SITUATIONS)

    with KERNELS[kernel]():
        fast = actions(actions_see_future=False)
        np.testing.assert_allclose(actions(actions_see_future=False, action_only=False), fast, atol=1e-4)
        assert np.abs(actions() - fast).max() > 0.01


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_packed_attention_equals_attention_under_a_mask(kernel, ranks):
    prompts, tokens, isolated = [range(4), range(4, 7), range(4)], [11, 7, 6], [5, 0, 6]
    torch.manual_seed(0)
    text = torch.randn(2, 7, 1, 8)
    samples = [torch.randn(3, count, 1, 8) for count in tokens]  # queries, keys and values

    expected = []
    for prompt, (q, k, v), count in zip(prompts, samples, isolated, strict=True):
        mask = torch.ones(len(q), len(prompt) + len(q), dtype=torch.bool)
        mask[:count, len(prompt) + count :] = False
        keys, values = (torch.cat([text[i, prompt], own])[:, 0] for i, own in enumerate([k, v]))
        expected.append(F.scaled_dot_product_attention(q[:, 0], keys, values, mask))

    pieces = [F.pad(sample, (0, 0, 0, 0, 0, -sample.shape[1] % ranks)).chunk(ranks, 1) for sample in samples]
    local = [torch.cat(of_rank, dim=1) for of_rank in zip(*pieces, strict=True)]
    k, v = torch.cat([text, *(held[1:] for held in local)], dim=1)
    found = []
    with KERNELS[kernel]():
        for rank, held in enumerate(local):
            packing = attention.pack(prompts, tokens, text.device, text.dtype, ranks, rank, isolated)
            attended = attention.attend(held[0], k, v, packing)
            found.append(attended[:, 0].split([piece[0].shape[1] for piece in pieces]))
    for of_sample, right in zip(zip(*found, strict=True), expected, strict=True):
        torch.testing.assert_close(torch.cat(of_sample)[: len(right)], right)


def test_in_training_only_inverse_dynamics_lets_actions_read_the_future(models, droid, tmp_path):
    modes = {"policy": 1, "inverse_dynamics": 1}
    job = support.job(
        tmp_path, models["qwen"], [droid], policy__actions_see_future=False, policy__modes=modes
    )
    trained, [windows] = support.unsharded_policy(job)
    prepared = [trained.prepare(0, w, np.random.default_rng(i)) for i, w in enumerate(windows.spread(6))]
    samples = trained.encode(prepared)
    is_future = torch.arange(3)[:, None, None] > 0
    other_futures = [replace(sample, latents=sample.latents + is_future) for sample in samples]
    other_actions = [replace(sample, row_noise=-sample.row_noise) for sample in samples]
    losses = trained.loss(samples)

    reads_future = (trained.loss(other_futures)["action_loss"] - losses["action_loss"]).abs() > 1e-6
    assert reads_future.tolist() == [sample.clean_frames == 3 for sample in samples]
    assert 0 < reads_future.sum() < len(samples)
    assert (trained.loss(other_actions)["video_loss"] != losses["video_loss"])[~reads_future].all()


def test_the_plan_leaves_out_the_attention_that_is_not_computed():
    arch = PUBLISHED["Nano"]
    saved = cost.generator_flops(arch, 3093, 149, False) - cost.generator_flops(arch, 3093, 149, False, 373)
    passes, layers, products, width = 3, 36, 2, 4096
    assert saved == pytest.approx(passes * layers * products * 2 * width * 373 * (3093 - 373))


def test_an_export_says_where_another_library_would_act_differently(
    one_rank, models, droid, trained, tmp_path, capfd
):
    job = support.job(tmp_path / "run", models["qwen"], [droid], steps=1, policy__actions_see_future=False)
    run = support.train(job)
    with pytest.raises(InputError, match="its actions always attend to future frames"):
        Export(run, to="lerobot").run(tmp_path / "lerobot")
    with pytest.raises(InputError, match="action_only=false"):
        Export(trained, to="lerobot", overrides={"policy.action_only": True}).run(tmp_path / "joint")
    out = Export(run, to="diffusers").run(tmp_path / "diffusers").out
    assert "will give other actions" in capfd.readouterr().err
    [reopened] = resolve(str(out))
    assert reopened.spec.kind.samples_actions_only


@pytest.mark.slow
def test_two_ranks_that_split_each_sample_train_as_one(models, droid, tmp_path):
    keys = {"policy__actions_see_future": False, "policy__max_delay": 3, "data": {"held_out": 0.25}}
    keys |= {"policy__modes": {"policy": 2, "inverse_dynamics": 1}, "held_out_windows": 3}
    runs = [
        support.train_on_ranks(
            support.job(tmp_path / str(n), models["edge"], [droid], sequence_parallel=n, **keys), n
        )
        for n in (1, 2)
    ]
    for curve in ("loss", "gradient_norm", "held_out_loss", "action_error"):
        np.testing.assert_allclose(*(support.metrics(run, curve) for run in runs), atol=1e-4, rtol=1e-5)
