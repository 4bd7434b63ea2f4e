"""This module holds the training benchmark's two sides. Each returns a function that does a unit of work."""

import os
from dataclasses import replace
from itertools import cycle

import numpy as np
import torch
import torch.distributed as dist

from benchmarks import peer
from embodia.datasets.dataset import Dataset
from embodia.datasets.mix import split
from embodia.platform import devices
from embodia.policies import inference
from embodia.training.held_out import situation_at
from embodia.training.setup import build_trainer, choose_layout


def our_step(job, **keys):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    backend = dist.get_default_backend_for_device(devices.current())
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    job = replace(job, recipe=job.recipe.model_copy(update=keys))
    trainer = build_trainer(job, choose_layout(job))
    if trainer.policy.latent_cache:
        windows = split(Dataset(job.data[0]), job.recipe.data, trainer.policy.window)[0]
        for window in windows.spread(len(windows)):
            trainer.policy.encode([trainer.policy.prepare(0, window, np.random.default_rng(0))])
        trainer.policy.latent_cache.flush()

    def step():
        measured = trainer.step()
        flops = measured["mfu"] * trainer.peak_flops * job.recipe.batch / measured["samples_per_second"]
        return {"flops": flops, "recompute": trainer.layout.recompute}

    return step


def _their_policy(folder, **options):
    from lerobot.configs import PreTrainedConfig
    from lerobot.policies.factory import get_policy_class, make_pre_post_processors

    peer.suit_older_transformers()
    config = PreTrainedConfig.from_pretrained(folder)
    config.device = devices.current().type
    for key, value in options.items():
        setattr(config, key, value)
    policy = get_policy_class(config.type).from_pretrained(folder, config=config, strict=True)
    return policy, *make_pre_post_processors(config, pretrained_path=str(folder))


def their_step(job, folder, compiled, recompute):
    """The step of `lerobot-train`, with fp32 master weights, the fused optimizer and EMA."""
    from lerobot.optim.ema import EMA, PowerEMAConfig
    from torchvision.transforms import v2

    recipe, embodiment, device = job.recipe, job.spec.robots[0].embodiment, devices.current()
    policy, preprocess, _ = _their_policy(
        folder, dtype=torch.float32, compile_model=compiled, gradient_checkpointing=recompute
    )
    size = policy.config.view_size
    crop = [int(0.95 * side) for side in size]
    augment = v2.Compose([v2.RandomCrop(crop), v2.Resize(size), v2.ColorJitter(0.3, 0.4, 0.5, 0.08)])
    dataset = peer.open_dataset(
        job.data[0],
        recipe.policy.chunk,
        embodiment.fps,
        embodiment.cameras,
        augment if recipe.policy.augment else None,
    )
    starts = peer.whole_windows(dataset, recipe.policy.chunk)
    batches = iter(
        torch.utils.data.DataLoader(
            dataset,
            recipe.batch,
            sampler=cycle(np.random.default_rng(0).permutation(starts).tolist()),
            num_workers=0
            if device.type == "cpu"
            else os.cpu_count() // 2,  # on a CPU they would share the cores
            pin_memory=device.type != "cpu",
        )
    )
    optimizer = torch.optim.AdamW(policy.get_optim_params(), recipe.optimizer.lr, (0.9, 0.99), fused=True)
    ema = EMA(policy, PowerEMAConfig())
    policy.train()

    def step():
        batch = next(batches)
        for key in dataset.meta.camera_keys:
            batch[key] = batch[key].to(device, non_blocking=True).float() / 255
        batch = preprocess(batch)
        with torch.autocast(device.type, torch.bfloat16, enabled=recipe.precision == "bfloat16"):
            loss, _ = policy(batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        ema.step(policy)
        return {"loss": loss.item()}

    return step


def _situation(job):
    return situation_at(
        split(Dataset(job.data[0]), job.recipe.data, job.recipe.policy.window)[0].take([0])[0]
    )


def our_chunk(job, **settings):
    spec = inference.with_values(job.spec, settings)
    policy, situation = spec.build(getattr(torch, job.recipe.precision)), _situation(job)
    (job.run / "nothing-trained").mkdir(exist_ok=True)
    policy.load_for_acting(devices.current(), job.run / "nothing-trained", compiled=True)
    return lambda: {"shape": policy.act(0, [situation]).shape}


def their_chunk(job, folder, compiled):
    dtype, situation = getattr(torch, job.recipe.precision), _situation(job)
    policy, preprocess, postprocess = _their_policy(folder, dtype=dtype, compile_model=compiled)

    def act():
        pictures = situation.history[-1].pictures.items()
        seen = {f"observation.images.{name}": torch.tensor(p).permute(2, 0, 1) / 255 for name, p in pictures}
        if policy.config.use_state:
            seen["observation.state"] = torch.tensor(situation.history[-1].state)
        chunk = policy.predict_action_chunk(preprocess(seen | {"task": situation.task}))
        return {"shape": postprocess(chunk).shape}

    return act
