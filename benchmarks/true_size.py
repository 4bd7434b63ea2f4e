"""This benchmark runs the main job at its real size: it trains, saves, resumes and serves Cosmos3 Edge.

The weights are random, the recipe is own-robot, and the job is compiled and in bf16. Each stage has a fresh
process. The ratio `memory` is the plan's peak over the measured one: that of the whole run on an accelerator,
and on a CPU that of the tensors during the steps. A CPU gets a batch of one and no held-out episodes.
"""

import argparse
import asyncio
import json
import math
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from benchmarks import bf16_on_cpu, tracing
from embodia.checkpoints import loading
from embodia.checkpoints.resolve import resolve
from embodia.datasets.dataset import Dataset
from embodia.errors import InputError
from embodia.platform import devices, drivers
from embodia.platform.cluster import ranks
from embodia.platform.config import settings
from embodia.platform.storage.files import Journal
from embodia.policies.cosmos3 import tiny
from embodia.policies.cosmos3.model.architecture import PUBLISHED
from embodia.policies.cosmos3.prompt_reader import typical_tokens
from embodia.policies.cosmos3.transforms import prompt
from embodia.policies.remote import client
from embodia.policies.remote.metadata import ServerMetadata
from embodia.serving import access
from embodia.serving.batcher import Batcher
from embodia.serving.server import Server
from embodia.stages.train.stage import plan_job, training_windows
from embodia.tools.doctor import checks as doctor
from embodia.training import loop
from embodia.training.held_out import situation_at
from embodia.training.job import EVENTS, METRICS
from embodia.training.recipe import Recipe
from embodia.training.trainer import Trainer
from tests import robots

EDGE = asdict(PUBLISHED["Edge"]) | {"action_gen": True}
SIZES = {"edge": (EDGE, tracing.WAN_VAE | {"decoder_base_dim": 256}), "tiny": (tiny.TRANSFORMER, tiny.VAE)}


def write_model(folder, size, data):
    """Write a diffusers folder, with the transformer in bf16 as NVIDIA's is, and return its parameters."""
    from diffusers import (
        AutoencoderKLWan,
        Cosmos3OmniPipeline,
        Cosmos3OmniTransformer,
        UniPCMultistepScheduler,
    )

    torch.manual_seed(0)
    sizes, vae = SIZES[size]
    with torch.device("meta"):
        transformer = Cosmos3OmniTransformer(**{"vocab_size": tiny.VOCABULARY} | sizes)
    transformer = torch.nn.Module.to(transformer, torch.bfloat16).to_empty(device="cpu").requires_grad_(False)
    for name, parameter in transformer.named_parameters():
        if parameter.ndim > 1:
            parameter.copy_(torch.randn(parameter.shape) * sizes["hidden_size"] ** -0.5)
        else:
            parameter.fill_("norm" in name)
    scheduler = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    parts = transformer, fitted_tokenizer(Dataset(data)), AutoencoderKLWan(**vae), scheduler
    Cosmos3OmniPipeline(*parts, enable_safety_checker=False).save_pretrained(folder, max_shard_size="5GB")
    return sum(parameter.numel() for parameter in transformer.parameters())


def fitted_tokenizer(dataset):
    """Return a tokenizer that gives the data's prompts about as many tokens as NVIDIA's would."""
    views = [camera.view for camera in dataset.embodiment.cameras]
    form = prompt.PromptForm("json", prompt.framing(views), (544, 736), dataset.embodiment.fps, 16, 17)
    texts = [form(task, 0) for task in list(dataset.tasks.values())[:100]]
    candidates = [tiny.make_tokenizer(texts, longest) for longest in range(3, 9)]
    return min(candidates, key=lambda one: abs(len(one.encode(texts[0])) + 10 - typical_tokens(texts[0])))


def check_model(folder):
    return list(doctor.check_model(str(folder)))


def train(data, run, keys):
    """Train as `embodia train` does with one worker, and return the CPU's peak of tensors in the steps."""
    peaks, step, device = [0], Trainer.step, devices.current()

    def watched(trainer):
        measured = {}
        peaks.append(tracing.peak_tensor_bytes(lambda: measured.update(step(trainer)), device))
        return measured

    run.mkdir(exist_ok=True)
    job = plan_job(settings.load("recipe", "own-robot", Recipe, keys), [Dataset(data)], run)
    with ranks.alone(), mock.patch.object(Trainer, "step", watched if device.type == "cpu" else step):
        loop.train(job)
    return max(peaks)


def serve(data, run, keys):
    """Ask the server for a chunk over a websocket, and return the actions and the seconds of each request."""
    stored, holder = resolve(str(run))[-1], loading.PolicyCache(compile=True)
    act = partial(holder.load(stored).act, 0)
    if holder.warning:
        raise InputError(holder.warning)
    recipe = settings.load("recipe", "own-robot", Recipe, keys)
    situation = situation_at(training_windows(recipe, [Dataset(data)])[0].take([0])[0])
    metadata = ServerMetadata(
        identity=stored.identity, step=stored.step, embodiment=stored.embodiments[0], past=0
    )

    def ask(port):
        served, seconds = client.describe(f"ws://127.0.0.1:{port}", None), []
        with closing(client.RemotePolicy(served, timeout=3600)) as policy:
            for _ in range(1 if devices.current().type == "cpu" else 4):
                start = time.perf_counter()
                actions = policy.act(0, [situation])[0]
                seconds.append(time.perf_counter() - start)
        return actions, seconds

    async def converse():
        with access.bind("127.0.0.1", 0, None) as bound:
            async with Server(Batcher(act), metadata, None).listening(bound):
                return await asyncio.to_thread(ask, bound.getsockname()[1])

    return asyncio.run(converse())


def in_fresh_process(title, function, *arguments):
    start = time.perf_counter()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        result = process.submit(_prepared, function, *arguments).result()
    print(f"{title:<28}{time.perf_counter() - start:>8.0f} s", flush=True)
    return result


def _prepared(function, *arguments):
    sys.stdout = sys.stderr
    if bf16_on_cpu.is_needed(devices.kind()):
        bf16_on_cpu.install()
    return function(*arguments)


def require(condition, fault):
    if not condition:
        sys.exit(f"FAILED: {fault}")


def measure(options, folder):
    cpu, model, run = devices.kind().type == "cpu", folder / "model", folder / "run"
    size = (480, 640) if options.size == "edge" else (96, 128)
    data = options.data or robots.make_dataset(folder / "data", robots.DROID, 20, 20, size)
    steps = options.steps or (3 if cpu else 16)
    saved = steps - max(steps // 4, 1)
    keys = {
        "model": str(model),
        "save_every": saved,
        "optimizer.warmup_steps": 0,
        "optimizer.decay_steps": 100,
    }
    keys |= {"batch": 1, "data.held_out": 0} if cpu else {"held_out_windows": 16}
    keys |= {"batch": options.batch} if options.batch else {}
    keys |= (
        {"policy.robot.view_size": [48, 64], "policy.robot.canvas": [96, 96]}
        if options.size == "tiny"
        else {}
    )

    parameters = in_fresh_process("write the model", write_model, model, options.size, data)
    checks = in_fresh_process("doctor --model", check_model, model) if options.doctor else []
    for check in checks:
        print(f"  {check.status:<8}{check.name:<14}{check.detail}")
    peaks = [
        in_fresh_process(title, train, data, run, keys | {"steps": until})
        for title, until in ((f"train to step {saved}, and save", saved), (f"resume to step {steps}", steps))
    ]
    actions, latencies = in_fresh_process("serve a chunk", serve, data, run, keys)

    rows = Journal(run / METRICS).unread()
    starts = [event for event in Journal(run / EVENTS).unread() if event["event"] == "started"]
    print(f"\n{'step':>4}{'loss':>10}{'samples/s':>12}{'MFU':>7}{'data wait s':>13}")
    for row in rows:
        loss = math.nan if row["loss"] is None else row["loss"]
        note = "  it compiles" * (row["step"] in (1, saved + 1))
        figures = f"{row['samples_per_second']:>12.3g}{row['mfu']:>7.2f}{row['data_wait_seconds']:>13.2f}"
        print(f"{row['step']:>4}{loss:>10.3f}{figures}{note}")
    planned = max(start["planned_bytes"] for start in starts)
    measured = max(peaks) if cpu else max(row["peak_memory_bytes"] for row in rows)
    print(
        f"\n{starts[0]['trainable_parameters']:,} of {parameters:,} parameters train: {starts[0]['layout']}"
    )
    print(
        f"The peak memory is {planned / 2**30:.2f} GiB by the plan, and {measured / 2**30:.2f} GiB measured."
    )
    print(f"A chunk of {actions.shape} took {min(latencies):.3g} s{', with compiling' * cpu}.")

    require(all(check.ok for check in checks), "doctor found a fault.")
    require(all(start["compiled"] for start in starts), f"it ran eagerly. {starts[0]['compile_obstacle']}")
    require([start["step"] for start in starts] == [0, saved], "it did not resume from its checkpoint.")
    require(
        [row["step"] for row in rows if row["gradient_norm"]] == [*range(1, steps + 1)], "a step was lost."
    )
    require(
        np.isfinite(actions).all() and actions.std() > 0, "the served actions are not numbers, or all equal."
    )
    batch = settings.load("recipe", "own-robot", Recipe, keys).batch
    warm = [row for row in rows if row["step"] not in (1, saved + 1)] or rows
    return {
        "ratios": {"memory": round(planned / measured, 3)},
        "samples_per_second": float(f"{statistics.median(row['samples_per_second'] for row in warm):.3g}"),
        "seconds_per_step": round(statistics.median(batch / row["samples_per_second"] for row in warm), 3),
        "mfu": round(statistics.median(row["mfu"] for row in warm), 3),
        "seconds_per_chunk": round(min(latencies), 3),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="an ingested data set; by default, a made-up one")
    parser.add_argument("--size", choices=SIZES, default="edge", help="tiny tests this script quickly")
    parser.add_argument("--folder", type=Path, help="where its 10 GB of temporary files go")
    parser.add_argument("--steps", type=int, help="at least 2; by default, 3 on a CPU and 16 elsewhere")
    parser.add_argument("--batch", type=int)
    parser.add_argument("--doctor", action="store_true", help="also run `embodia doctor --model`")
    options = parser.parse_args()
    with ExitStack() as stack:
        if options.folder:
            options.folder.mkdir(parents=True, exist_ok=True)
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=options.folder))).resolve()
        os.environ["EMBODIA_HOME"] = str(folder / "home")
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler would announce every start and stop
        try:
            drivers.refuse_unusable_gpu()
            if bf16_on_cpu.is_needed(devices.kind()):
                print("This CPU has no bf16 instructions, so products of bf16 tensors are computed in fp32.")
            print(json.dumps(measure(options, folder)))
        except InputError as error:
            sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
