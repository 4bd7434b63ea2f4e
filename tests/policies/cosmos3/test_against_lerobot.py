"""LeRobot's Cosmos3, loading our export, is the judge of the canvas, the prompt, the loss and the sampler."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lerobot.configs import PreTrainedConfig
from lerobot.policies.cosmos3 import processor_cosmos3 as processors
from lerobot.policies.cosmos3.modeling_cosmos3 import FlowState, OmniMoTModel
from lerobot.policies.factory import get_policy_class, make_pre_post_processors
from scipy.spatial.transform import Rotation

from benchmarks import peer
from embodia import checkpoints
from embodia.errors import InputError
from embodia.policies.cosmos3.model import flow
from embodia.policies.cosmos3.transforms import prompt
from embodia.policies.cosmos3.transforms.canvas import Canvas, composite_size, nearest_canvas
from embodia.stages.export import Export
from embodia.training.held_out import situation_at
from tests import robots, support

CASES = {
    "nano-droid": ("qwen", "droid", {"normalise": False}, {"policy__guidance": 3}),
    "edge-droid": (
        "edge",
        "droid",
        {"normalise": False},
        {"policy__guidance": 3, "policy__guide_above": 960},
    ),
    "nano-libero": ("qwen", "libero", {"view_size": [64, 64]}, {}),
}


@pytest.fixture(scope="module", params=CASES)
def pair(request, one_rank, models, tmp_path_factory):
    peer.suit_older_transformers()
    backbone, data, robot, keys = CASES[request.param]
    folder, data = tmp_path_factory.mktemp("pair"), request.getfixturevalue(data)
    keys |= {
        "policy__robot": robot,
        "policy__sampling_steps": 4,
        "policy__prompt_dropout": 0,
        "policy__execute": 8,
    }
    job = support.job(
        folder / "run", models[backbone], [data], steps=1, batch=1, policy__pad_windows=False, **keys
    )
    out = Export(support.train(job), to="lerobot").run(folder / "out").out
    config = PreTrainedConfig.from_pretrained(out)
    config.device = "cpu"
    theirs = get_policy_class(config.type).from_pretrained(out, config=config, strict=True)
    on_cpu = {"device_processor": {"device": "cpu"}}
    before, after = make_pre_post_processors(config, pretrained_path=str(out), preprocessor_overrides=on_cpu)
    ours = support.acting_policy(checkpoints.find(job.run)[-1])
    windows = support.unsharded_policy(job)[1][0].take([0, 24, 40])
    return SimpleNamespace(ours=ours, theirs=theirs, before=before, after=after, windows=windows)


def their_batch(windows, training):
    batch = {"task": [window.task for window in windows]}
    for camera in windows[0].dataset.embodiment.cameras:
        clips = (
            torch.tensor(np.stack([w.pictures(camera.name) for w in windows])).permute(0, 1, 4, 2, 3) / 255
        )
        batch[f"observation.images.{camera.name}"] = clips if training else clips[:, 0]
    if windows[0].states.size:
        batch["observation.state"] = torch.tensor(np.stack([window.states[-1] for window in windows]))
    return batch | ({"action": torch.tensor(np.stack([w.actions for w in windows]))} if training else {})


def their_inputs(policy, batch, samples):
    shared = (
        "input_ids",
        "attention_mask",
        "pixel_values_videos_gen",
        "video_grid_thw_gen",
        "second_per_grid_ts_gen",
    )
    noise = FlowState(
        *(torch.tensor(np.stack([getattr(s, n) for s in samples])) for n in ("video_noise", "row_noise"))
    )
    return {key: batch[key] for key in shared} | {"state": policy.prepare_state(batch), "noise": noise}


def test_canvas_prompt_and_loss(pair):
    samples = [
        pair.ours.prepare(0, window, np.random.default_rng(i)) for i, window in enumerate(pair.windows)
    ]
    batch = pair.before(their_batch(pair.windows, training=True))
    for i, sample in enumerate(samples):
        assert list(sample.prompt) == batch["input_ids"][i][batch["attention_mask"][i].bool()].tolist()
        canvas = sample.transform.draw(sample.pictures).transpose(0, 1) / 127.5 - 1
        assert torch.equal(canvas, batch["pixel_values_videos_gen"][i])
    sigmas = torch.tensor([sample.sigma for sample in samples])
    expected, _ = pair.theirs.model(
        actions=pair.theirs.prepare_action(batch),
        video_sigmas=sigmas,
        action_sigmas=sigmas,
        **their_inputs(pair.theirs, batch, samples),
    )
    torch.testing.assert_close(
        pair.ours.loss(pair.ours.encode(samples))["loss"].mean(), expected, atol=1e-4, rtol=0
    )


def test_sampled_actions(pair):
    situations = [situation_at(window) for window in pair.windows]
    samples = [pair.ours._acting_sample(pair.ours.transforms[0], situation) for situation in situations]
    batch = pair.before(their_batch(pair.windows, training=False))
    negative = {key: batch[key] for key in ("negative_input_ids", "negative_attention_mask")}
    actions, _ = pair.theirs.model.generate(**negative, **their_inputs(pair.theirs, batch, samples))
    expected = pair.after(actions[..., : pair.theirs.config.original_action_dim])
    np.testing.assert_allclose(pair.ours.act(0, situations), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("views", "view", "canvas", "latents"),
    [
        (3, (360, 640), (544, 736), (33, 40)),
        (2, (256, 256), (192, 320), (10, 20)),
        (1, (721, 1281), (720, 1280), (45, 79)),
    ],
)
def test_canvases_at_full_size(views, view, canvas, latents):
    ours = Canvas(views, view, nearest_canvas(composite_size(views, view)))
    assert (ours.size, ours.latent_size) == (canvas, latents)
    pictures = torch.randint(
        256, (views, 1, 180, 320, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )
    step = processors.Cosmos3VideoCanvasProcessorStep([], view, 15, 32)
    composite = step.compose([step.prepare_view(p.permute(0, 3, 1, 2) / 255, view) for p in pictures])
    expected, _ = step.fit_canvas((composite * 255).clamp(0, 255).to(torch.uint8))
    assert torch.equal(ours.draw([ours.view(p) for p in pictures]), expected[0])


def test_idle_rows():
    rng, counts = np.random.default_rng(0), set()
    names = [f"{part.name}_{i}" for part in robots.LIBERO.action for i in range(part.size)]
    step = processors.Cosmos3IdleFrameProcessorStep(names, 20)
    for _ in range(100):
        moves = rng.random((3, 16, 1)) < 0.08
        turns = Rotation.from_rotvec(rng.normal(0, 1e-4, (16, 3)) + 0.01 * moves[0]).as_matrix()
        travel, gripper = rng.normal(0, 5e-5, (16, 3)) + 1e-3 * moves[1], 0.02 * moves[2].cumsum(axis=0)
        rows = np.concatenate([travel, turns[:, :, 0], turns[:, :, 1], gripper], axis=1)
        counts.add(count := prompt.idle_rows(rows, robots.LIBERO.action, 20))
        assert count == step.count(torch.tensor(rows)[None], None, 20).item()
    assert len(counts) > 8


def test_noise_levels():
    torch.manual_seed(0)
    rng, levels = np.random.default_rng(0), [0.05, 0.25, 0.5, 0.75, 0.95]
    theirs = OmniMoTModel.sample_train_time(None, "waver", 50_000, 5.0)
    ours = [flow.draw_sigma(rng, 5) for _ in range(50_000)]
    np.testing.assert_allclose(np.quantile(ours, levels), np.quantile(theirs, levels), atol=0.01)


def test_a_policy_that_lerobot_cannot_reproduce_is_refused(trained, tmp_path):
    with pytest.raises(InputError, match=r"only NVIDIA's canvases.*canvas=null"):
        Export(trained, to="lerobot").run(tmp_path / "out")
    assert Export(trained, to="diffusers").run(tmp_path / "out").out.joinpath("model_index.json").exists()
