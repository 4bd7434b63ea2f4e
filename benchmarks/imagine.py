"""`imagine` against the trivial baselines, on held-out episodes of the demo's data set.

The `tiny` model's VAE is random and decodes nothing, so this fits one to the training episodes' frames, and
then trains the tiny transformer in all three modes. A ratio is the baseline's error over the model's.

    python -m benchmarks.imagine runs/demo/ingest OUT
"""

import argparse
import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from diffusers import AutoencoderKLWan

from embodia.checkpoints import loading
from embodia.checkpoints.resolve import resolve
from embodia.datasets.dataset import Dataset
from embodia.datasets.held_out import split_for
from embodia.datasets.mix import DataSettings, split
from embodia.platform import cluster, progress
from embodia.platform.config import settings
from embodia.policies import Robot
from embodia.policies.cosmos3 import tiny
from embodia.policies.cosmos3.define import unnormalised_config
from embodia.policies.cosmos3.model.vae import VideoDecoder, load_autoencoder
from embodia.policies.cosmos3.transforms.transform import Transform
from embodia.stages.imagine import Imagine
from embodia.stages.imagine.episodes import roll
from embodia.stages.imagine.planning import MODES
from embodia.stages.imagine.scoring import scores, video_errors
from embodia.stages.imagine.sources import DatasetSource
from embodia.stages.train import Train
from embodia.training.recipe import Recipe

CHANNELS = 8  # of 48, a patch would have more values than the tiny transformer is wide, and keep its noise
VAE = {
    "z_dim": CHANNELS,
    "latents_mean": [0.0] * CHANNELS,
    "latents_std": [1.0] * CHANNELS,
    # Wan's strides with one stage fewer, which a CPU fits in minutes.
    "patch_size": 4,
    "in_channels": 48,
    "out_channels": 48,
    "base_dim": 16,
    "decoder_base_dim": 16,
    "dim_mult": [1, 2, 2],
    "temperal_downsample": [True, True],
}
RECIPE = {
    "policy.modes": {"forward_dynamics": 2, "inverse_dynamics": 1, "policy": 1},
    "data.held_out": 0.1,
    "optimizer.lr": 3e-3,
    "batch": 16,
    "save_untrained": False,
    "compile": False,
}
_CLIPS_PER_STEP, _LATENT_NOISE = 2, 0.15


def write_model(folder, data, steps):
    """A tiny Cosmos3 with a random transformer, and a VAE that has seen no held-out frame."""
    recipe, dataset = settings.load("recipe", "tiny", Recipe, RECIPE), Dataset(data)
    convention = unnormalised_config(recipe.policy.robot, dataset.embodiment, dataset.picture_size, str(data))
    robot = Robot(name=dataset.name, embodiment=dataset.embodiment, convention=convention.model_dump())
    transform, training = (
        Transform(robot, recipe.policy.chunk),
        split(dataset, recipe.data, recipe.policy.window)[0],
    )
    clips = torch.stack(
        [
            transform.draw([torch.from_numpy(window.pictures(camera)) for camera in convention.cameras])
            for window in training.spread(len(training))
        ]
    )
    prompts = [transform.prompt(task, idle) for task in dataset.tasks.values() for idle in (0, None)]
    sizes = {"latent_channel": CHANNELS, "patch_latent_dim": 4 * CHANNELS}
    tiny.write(folder, tiny.make_tokenizer(prompts), transformer=sizes, vae=VAE)
    vae = AutoencoderKLWan.from_pretrained(folder / "vae")
    fit(vae, clips, steps)
    vae.save_pretrained(folder / "vae")


def fit(vae, clips, steps):
    def draw(count):
        return clips[torch.randint(len(clips), (count,))].transpose(1, 2) / 127.5 - 1

    torch.manual_seed(0)
    optimizer = torch.optim.Adam(vae.parameters(), betas=(0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 4e-3, steps, pct_start=0.05, anneal_strategy="linear", cycle_momentum=False
    )
    with progress.bar("VAE", steps) as report:
        for step in range(steps):
            video = draw(_CLIPS_PER_STEP)
            latents = vae.encode(video).latent_dist.mode()
            # The decoder must bear the errors of a small generator.
            noise = _LATENT_NOISE * latents.std((0, 2, 3, 4), keepdim=True) * torch.randn_like(latents)
            loss = (vae.decode(latents + noise).sample - video).square().mean()
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(vae.parameters(), 0.1)
            optimizer.step()
            schedule.step()
            report(step + 1, f"error {127.5 * loss.item() ** 0.5:.1f}")
    with torch.no_grad():
        std, mean = torch.std_mean(vae.encode(draw(64)).latent_dist.mode(), (0, 2, 3, 4))
    vae.register_to_config(latents_mean=mean.tolist(), latents_std=std.tolist())


def controls(run, data):
    """Video errors to set beside the model's: without the transformer, and with the wrong actions."""
    source, stored = DatasetSource(Dataset(data), None), resolve(str(run))[-1]
    policy, robot = loading.PolicyCache().load(stored), stored.embodiments[0]
    model, held = stored.spec.kind.world_model(stored.spec, 0), DataSettings(held_out=RECIPE["data.held_out"])
    decoder = VideoDecoder(load_autoencoder(policy.folder))
    predict = partial(model.predict, policy, "forward_dynamics")
    episodes = list(split_for(source.dataset, held.held_out).scored)
    reals = [source.open(episode, 0) for episode in episodes]
    others = [source.open(episode, 0) for episode in source.episodes if episode not in episodes]
    mean_frame = np.mean([frame for real in others for frame in real.composed_frames(model)], axis=0)

    def round_trip(real):
        frames = torch.from_numpy(np.stack(list(real.composed_frames(model))))
        frames = torch.cat([frames, *[frames[-1:]] * (-(len(frames) - 1) % 4)])
        return decoder(policy.vae(frames[None]))[0, : real.frames].numpy()

    swapped = [
        replace(real, actions=other.actions[np.minimum(np.arange(real.frames), other.frames - 1)])
        for real, other in zip(reals, others, strict=False)
    ]
    videos = {
        "the VAE alone": map(round_trip, reals),
        "other actions": (one.pictures for one in roll(predict, "forward_dynamics", robot, model, swapped)),
        "the mean frame": (np.stack([mean_frame] * real.frames) for real in reals),
    }
    return {
        name: scores(
            (real.frames, video_errors(video, real.composed_frames(model)))
            for video, real in zip(its, reals, strict=True)
        )[0]
        for name, its in videos.items()
    }


def measure(data, out, vae_steps, steps):
    """The rows of the table. Repeating it reuses the model and the run."""
    if not (out / "model").exists():
        write_model(out / "fitting", data, vae_steps)
        (out / "fitting").rename(out / "model")
    keys = RECIPE | {"model": str(out / "model"), "steps": steps, "save_every": steps}
    Train("tiny", [data], workers=1, overrides=keys).run(out / "run")
    rows = {}
    for mode in MODES:
        summary = Imagine(out / "run", data, mode=mode, limit=20).run(out / mode).summary
        assert summary["scored_on"] == "held_out"
        rows |= {f"{mode} {row['of']}": row for row in summary["scores"] if "." not in row["of"]}
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--vae-steps", type=int, default=1400)
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()
    try:
        rows = measure(options.data, options.out.resolve(), options.vae_steps, options.steps)
    finally:
        cluster.disconnect()
    print(f"{'case':<28}{'error':>9}{'baseline':>14}{'its error':>11}{'wins':>10}")
    for case, row in (rows | controls(options.out / "run", options.data)).items():
        wins = f"{row['wins']} of {row['episodes']}"
        print(f"{case:<28}{row['error']:>9.3g}{row['baseline']:>14}{row['baseline_error']:>11.3g}{wins:>10}")
    ratios = {case: round(row["baseline_error"] / row["error"], 2) for case, row in rows.items()}
    print(json.dumps({"ratios": ratios}))


if __name__ == "__main__":
    main()
