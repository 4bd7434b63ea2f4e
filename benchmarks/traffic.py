"""This benchmark counts the bytes between nodes in one step of Super on 64 nodes of 8.

The peer is stock FSDP2 over diffusers' joint layers.

Each side runs its real training code as the first of 512 fake ranks, in bf16. We take the layout that `plan`
picks for 80 GB. Stock FSDP2 is granted a single pass, whether that would fit or not. It runs at its default,
and at its best setting, which keeps each layer's weights inside the node for the backward pass.

Each case has four ratios. CASE_into_node_best and CASE_into_node compare the bytes into each node, which is
what a network carries, with the best and the default setting. CASE_best and CASE compare a rank's payload.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from benchmarks import tracing
from embodia.datasets.dataset import Dataset
from embodia.platform.config import settings
from embodia.policies.cosmos3.model.architecture import PUBLISHED
from embodia.policies.cosmos3.model.generator import Generator
from embodia.stages.train.stage import plan_job
from embodia.training.estimate import layouts
from embodia.training.layout import Cluster
from embodia.training.recipe import Recipe
from embodia.training.setup import build_trainer
from tests import robots

PER_NODE, GPU_BYTES = 8, 80e9
CASES = {
    "lossless": {"policy.prompt_cache_gib": 0},
    "cached": {"policy.prompt_cache_gib": 8},
    "compressed": {"policy.prompt_cache_gib": 0, "compress_gradients": True},
}
# The values of `reshard_after_forward`, by the ending of the ratios' names. None is FSDP2's default.
STOCK = {"_best": PER_NODE, "": None}


def ours(job, layout):
    with (
        tracing.fake_trainer(job, layout) as trainer,
        tracing.Collectives(layout.cluster.per_node) as counted,
    ):
        trainer.work()
    return counted


def stock(arch, ranks, reshard):
    """Stock FSDP2 trains on video alone, because diffusers' action heads read their inputs' values."""
    from diffusers import Cosmos3OmniTransformer

    sizes = {name: value for name, value in asdict(arch).items() if name not in ("sound_gen", "sound_dim")}
    with torch.device("meta"):
        model = Cosmos3OmniTransformer(**sizes, action_gen=True)
        trained = {name for name, _ in Generator(arch).named_parameters()}
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name in trained)
    model.enable_gradient_checkpointing()
    with tracing.fake_ranks(ranks):
        precision = MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16, cast_forward_inputs=False)
        mesh = dist.device_mesh.init_device_mesh("cpu", (ranks,))
        for module in (*model.layers, model):
            fully_shard(module, mesh=mesh, mp_policy=precision, reshard_after_forward=reshard)
        with FakeTensorMode(allow_non_fake_inputs=True), tracing.Collectives(PER_NODE) as counted:
            model.to_empty(device="cpu")
            text, video = torch.arange(149), torch.arange(149, 149 + 3060)
            model(
                input_ids=text,
                text_indexes=text,
                position_ids=torch.zeros(3, len(text) + len(video)),
                und_len=len(text),
                sequence_length=len(text) + len(video),
                vision_tokens=[torch.zeros(1, 48, 9, 33, 40, dtype=torch.bfloat16)],
                vision_token_shapes=[(9, 17, 20)],
                vision_sequence_indexes=video,
                vision_mse_loss_indexes=video,
                vision_timesteps=torch.zeros(len(video)),
                vision_noisy_frame_indexes=[torch.arange(9)],
            ).sample[0].sum().backward()
    return counted


def on_real_rank(rank, job, layout):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=(job.run / "meeting").as_uri(), rank=rank, world_size=4)
    trainer = build_trainer(job, layout)
    with tracing.Collectives(layout.cluster.per_node) as counted:
        trainer.work()
    trainer.close()
    dist.barrier()
    return counted.payload


def check_on_real_ranks(folder):
    """A tiny model on two nodes of two must send what its trace says."""
    keys = {"batch": 8, "micro_batch": 1, "policy.robot.canvas": [64, 64], "policy.augment": False}
    keys |= CASES["compressed"] | {"model": "tiny", "policy.cache_latents": False, "compile": False}
    data = robots.make_dataset(folder / "data", robots.DROID, episodes=2, frames=36, size=(36, 64))
    recipe = settings.load("recipe", "super-droid", Recipe, keys | {"policy.robot.view_size": [36, 64]})
    job = plan_job(recipe, [Dataset(data)], folder)
    layout = replace(
        layouts.choose(job.recipe, job.workload, Cluster(4, 2, GPU_BYTES)), shard=4, frozen_shard=4
    )
    layout = replace(layout, weights="node", gradients="node")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.tracing", "diffusers.models.autoencoders.autoencoder_kl_wan"])
    with ProcessPoolExecutor(4, context) as processes:
        real, *_ = processes.map(on_real_rank, range(4), [job] * 4, [layout] * 4)
    traced = ours(job, layout).payload
    print(f"A tiny model sent {real.total():,} bytes on real ranks, and {traced.total():,} in its trace.")
    if real != traced:
        raise SystemExit(f"The trace is wrong: {traced} against {real}")


def show(side, counted):
    print(f"{side:<40}{counted.wire / 1e9:>30.1f}{counted.payload.total() / 1e9:>20.1f}", flush=True)
    return counted


def compare(case, counted, peers):
    into_node = {f"{case}_into_node{end}": peer.wire / counted.wire for end, peer in peers.items()}
    payload = {case + end: peer.payload.total() / counted.payload.total() for end, peer in peers.items()}
    return {name: round(ratio, 2) for name, ratio in (into_node | payload).items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=64)
    parser.add_argument("--layers", type=int, default=64)
    options = parser.parse_args()
    arch, ranks = replace(PUBLISHED["Super"], num_hidden_layers=options.layers), options.nodes * PER_NODE
    ratios = {}
    with tempfile.TemporaryDirectory() as folder:
        check_on_real_ranks(Path(folder, "tiny"))
        print(f"{'':<40}{'into each node, GB (computed)':>30}{'payload, GB a rank':>20}")
        peers = {
            end: show(f"stock FSDP2, reshard_after_forward={reshard}", stock(arch, ranks, reshard))
            for end, reshard in STOCK.items()
        }
        for case, keys in CASES.items():
            job = tracing.weightless_job(Path(folder, "super"), arch, keys)
            layout = layouts.choose(
                job.recipe,
                job.workload,
                Cluster(ranks, PER_NODE, layouts.usable_bytes(job.recipe, GPU_BYTES)),
            )
            if not layouts.fits(job.recipe, job.workload, layout):
                raise layouts.refusal(job.recipe, job.workload, layout)
            counted = show(case, ours(job, layout))
            peak = layouts.peak_bytes(job.recipe, job.workload, layout)
            print(f"  {peak / 1e9:.1f} GB by estimate: {layout.summary()}")
            ratios |= compare(case, counted, peers)
    wire_ratios = {case: ratios[f"{case}_into_node"] for case in CASES}
    print(json.dumps({"ratios": ratios, "wire_ratios": wire_ratios}))


if __name__ == "__main__":
    main()
