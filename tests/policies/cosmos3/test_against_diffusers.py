"""diffusers is the judge of the network."""

import json
import shutil
from contextlib import nullcontext
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKLWan, Cosmos3OmniPipeline, Cosmos3OmniTransformer

from embodia import checkpoints
from embodia.policies.cosmos3.interop.reference import diffusers_velocity
from embodia.policies.cosmos3.model import generator
from embodia.policies.cosmos3.model.architecture import Architecture
from embodia.policies.cosmos3.model.generator import Generator
from embodia.policies.cosmos3.model.vae import VideoEncoder
from embodia.policies.cosmos3.transforms import samples
from embodia.stages.export import Export
from embodia.tools.doctor.checks import check_model
from tests import flash, support

MODES = ("policy", "forward_dynamics", "inverse_dynamics", "video")
TRAINED_PARTS = (
    "moe_gen",
    ".add_q_proj.",
    ".add_k_proj.",
    ".add_v_proj.",
    ".to_add_out.",
    ".norm_added_",
    ".k_norm_und_",
)
TRAINED_STARTS = ("time_embedder.", "proj_in.", "proj_out.", "action_proj_", "action_modality_embed")


def load(folder):
    return Cosmos3OmniTransformer.from_pretrained(folder / "transformer")


def trains(name):
    return any(part in name for part in TRAINED_PARTS) or name.startswith(TRAINED_STARTS)


def their_loss(transformer, sample, mode):
    """NVIDIA's objective, written out for one sample."""
    video, rows, sigma = sample.latents, torch.tensor(sample.rows), sample.sigma
    video_noise, row_noise = torch.tensor(sample.video_noise), torch.tensor(sample.row_noise)
    state = int(sample.transform.config.state_row)
    clean_frames, clean_rows = {
        "policy": (1, state),
        "forward_dynamics": (1, len(rows)),
        "inverse_dynamics": (video.shape[1], state),
        "video": (sample.clean_frames, 0),
    }[mode]
    noisy_video, noisy_rows = video.clone(), rows.clone()
    noisy_video[:, clean_frames:] = (sigma * video_noise + (1 - sigma) * video)[:, clean_frames:]
    noisy_rows[clean_rows:] = (sigma * row_noise + (1 - sigma) * rows)[clean_rows:]
    clips = replace(
        samples.stack([sample], torch.device("cpu"))[0].clean,
        video=noisy_video[None],
        rows=noisy_rows[None],
        noised_frames=torch.arange(video.shape[1])[None] >= clean_frames,
        noised_rows=torch.arange(len(rows))[None] >= clean_rows,
        timestep=torch.tensor([1000 * sigma]),
    )
    video_velocity, row_velocity = diffusers_velocity(transformer, clips, 0, sample.prompt)
    loss = 10 * (video_velocity - (video_noise - video))[:, clean_frames:].square().sum() / video.numel()
    if mode == "video":
        assert len(rows) == 0
        return loss
    width = sample.transform.width
    return loss + 10 * (row_velocity - (row_noise - rows))[clean_rows:, :width].square().sum() / (
        len(rows) * width
    )


def batch_in(mode, policy, data):
    policy.settings = policy.settings.model_copy(update={"modes": {mode: 1}})
    windows = [(robot, window) for robot, source in enumerate(data) for window in source.spread(4)]
    return policy.encode([policy.prepare(*pair, np.random.default_rng(i)) for i, pair in enumerate(windows)])


def assert_same_loss_and_gradients(policy, transformer, encoded, modes):
    policy.generator.zero_grad()
    ours = policy.loss(encoded)["loss"]
    theirs = torch.stack([their_loss(transformer, *pair) for pair in zip(encoded, modes, strict=True)])
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    ours.mean().backward()
    theirs.mean().backward()
    expected = {name: p for name, p in transformer.named_parameters() if trains(name)}
    found = dict(policy.generator.named_parameters())
    assert found.keys() == expected.keys()
    for name, parameter in expected.items():
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        torch.testing.assert_close(found[name].grad, gradient, atol=1e-4, rtol=0, msg=name)


@pytest.fixture(scope="module", params=support.BACKBONES)
def mixed(request, models, droid, libero, tmp_path_factory):
    """Two embodiments, with and without a state row. DROID's latents are 5 high, so patches are padded."""
    model, keys = models[request.param], {"policy__reset_action_heads": False, "policy__prompt_cache_gib": 0}
    return model, *support.unsharded_policy(
        support.job(tmp_path_factory.mktemp("run"), model, [droid, libero], **keys)
    )


@pytest.mark.parametrize("mode", MODES)
def test_loss_and_gradients_in_each_mode(mixed, mode):
    model, policy, data = mixed
    encoded = batch_in(mode, policy, data[:1])
    assert len({len(sample.prompt) for sample in encoded}) > 1
    assert_same_loss_and_gradients(policy, load(model), encoded, [mode] * len(encoded))


@pytest.mark.parametrize("kernels", [nullcontext, flash.kernels], ids=["masked", "ragged"])
def test_loss_and_gradients_with_modes_and_embodiments_in_one_batch(mixed, kernels):
    model, policy, data = mixed
    pairs = [(sample, mode) for mode in MODES for sample in batch_in(mode, policy, data)[::3]]
    with kernels():
        assert_same_loss_and_gradients(policy, load(model), *zip(*pairs, strict=True))


@pytest.mark.parametrize("frames", [1, 9, 17])
def test_a_whole_clip_encodes_as_diffusers_does_in_pieces(models, frames):
    vae = AutoencoderKLWan.from_pretrained(models["qwen"] / "vae")
    clip = torch.randint(
        256, (2, frames, 3, 48, 64), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )
    mean, std = (torch.tensor(v).view(-1, 1, 1, 1) for v in (vae.config.latents_mean, vae.config.latents_std))
    expected = (vae.encode(clip.transpose(1, 2) / 127.5 - 1).latent_dist.mode() - mean) / std
    torch.testing.assert_close(VideoEncoder(vae)(clip), expected, atol=1e-4, rtol=0)


PUBLISHED = {
    "super": (
        {"hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 64, "num_attention_heads": 64},
        718,
        31_256_947_904,
    ),
    "nano": ({"rope_scaling": {"mrope_section": [24, 20, 20]}, "use_moe": True}, 410, 6_982_401_216),
    "edge": (
        {"hidden_size": 2048, "intermediate_size": 9216, "num_hidden_layers": 28, "num_attention_heads": 16}
        | {"hidden_act": "relu2", "qk_norm_for_text": False, "use_und_k_norm_for_gen": True},
        322,
        1_423_383_232,
    ),
}


@pytest.mark.parametrize("size", PUBLISHED)
def test_the_published_sizes_train_the_published_tensors(size, tmp_path):
    config, tensors, parameters = PUBLISHED[size]
    (tmp_path / "transformer").mkdir()
    (tmp_path / "transformer/config.json").write_text(
        json.dumps(config | {"action_gen": True, "action_dim": 64})
    )
    with torch.device("meta"):
        trained = [p for p in Generator(Architecture.read(tmp_path)).parameters() if p.requires_grad]
    assert (len(trained), sum(p.numel() for p in trained)) == (tensors, parameters)


@pytest.mark.parametrize("lora_rank", [None, 4])
def test_an_export_loads_in_diffusers_with_frozen_tensors_untouched(
    one_rank, models, droid, tmp_path, lora_rank
):
    job = support.job(
        tmp_path / "run", models["edge"], [droid], policy__lora_rank=lora_rank, optimizer={"lr": 1e-2}
    )
    Export(support.train(job), to="diffusers").run(tmp_path / "out")
    before, after = (
        support.tensors(models["edge"] / "transformer"),
        support.tensors(tmp_path / "out/transformer"),
    )
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    in_lora = ("add_q_proj", "add_k_proj", "add_v_proj", "to_add_out", "action_")
    assert changed == {
        n for n in before if trains(n) and (not lora_rank or any(part in n for part in in_lora))
    }

    pipeline = Cosmos3OmniPipeline.from_pretrained(tmp_path / "out")
    policy, data = support.unsharded_policy(job)
    ema = support.tensors(checkpoints.find(job.run)[-1].path / "policy/ema")
    policy.generator.load_state_dict(ema, strict=False)  # with LoRA, not merged
    for sample in batch_in("policy", policy, data):
        expected = their_loss(pipeline.transformer, sample, "policy")
        torch.testing.assert_close(policy.loss([sample])["loss"][0], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("backbone", support.BACKBONES)
def test_doctor_passes_weights_in_bf16(models, backbone, tmp_path):
    folder = shutil.copytree(models[backbone], tmp_path / "model")
    load(models[backbone]).to(torch.bfloat16).save_pretrained(folder / "transformer", max_shard_size="300KB")
    assert [(check.name, check.ok) for check in islice(check_model(str(folder)), 3)] == [
        ("video", True),
        ("actions", True),
        ("latents", True),
    ]


def test_doctor_notices_a_wrong_formula(models, monkeypatch):
    monkeypatch.setattr(generator, "rotate", lambda x, rotation: x)
    assert [check.ok for check in islice(check_model(str(models["qwen"])), 3)] == [False, False, True]
