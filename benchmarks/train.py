"""This benchmark times whole training steps and whole action chunks, beside LeRobot's Cosmos3.

Both sides get the same weights, data, batch, threads, precision and EMA, each in a fresh process. LeRobot is
timed compiled and not, and the faster counts. The model is Nano with fewer layers, and on a CPU narrower too.
"""

import argparse
import json
import math
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import tracing, train_sides
from embodia.datasets.dataset import Dataset
from embodia.platform import devices
from embodia.platform.config import settings
from embodia.policies.cosmos3 import cost, tiny
from embodia.policies.cosmos3.model.architecture import Architecture
from embodia.policies.cosmos3.model.vae import VideoEncoder
from embodia.stages.train.stage import plan_job
from embodia.training.recipe import Recipe
from tests import robots

CASES = ("libero", "droid", "capped", "inference", "memory")
DROID_TOKENS, DROID_PROMPT_TOKENS, DROID_VAE_FLOPS = 3093, 149, 46.6e12
SHAPES = {"libero": (robots.LIBERO, (256, 256), 28), "droid": (robots.DROID, (360, 640), 48)}


def write_model(folder, layers, width):
    from diffusers import AutoencoderKLWan

    sizes = {
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": width // 128,
        "num_key_value_heads": max(width // 512, 1),
        "head_dim": 128,
        "rope_axes_dim": [24, 20, 20],
        "rope_theta": 5e6,
    }
    ours, nano = (
        cost.generator_flops(arch, DROID_TOKENS, DROID_PROMPT_TOKENS, lora=False)
        for arch in (Architecture(**sizes), Architecture())
    )

    def vae_share(vae):
        with torch.device("meta"), FlopCounterMode(display=False) as counter:
            VideoEncoder(AutoencoderKLWan(**tiny.VAE | vae))(torch.empty(1, 33, 3, 544, 736))
        return counter.get_total_flops() / ours

    # Whole multiples of 8 channels, or convolutions fall off their fast paths.
    vaes = [
        {"base_dim": dim, "num_res_blocks": blocks}
        for dim in (8, 16, 24, 32, 40, 48, 64, 96, 160)
        for blocks in (1, 2)
    ]
    vae = min(vaes, key=lambda vae: abs(vae_share(vae) - DROID_VAE_FLOPS / nano))

    tiny.write(folder, tracing.droid_tokenizer(), transformer=sizes, vae=vae)
    print(
        f"{layers} layers of width {width}; "
        f"the VAE costs {vae_share(vae):.0%} of the generator's FLOPs (Nano: {DROID_VAE_FLOPS / nano:.0%})"
    )


def prepare(scratch, shape, batch, precision, layers, width):
    """Our job, and the same policy as LeRobot loads it."""
    write_model(scratch / "model", layers, width)
    embodiment, size, frames = SHAPES[shape]
    data = robots.make_dataset(scratch / shape / "data", embodiment, episodes=3, frames=frames, size=size)
    keys = {"model": str(scratch / "model"), "batch": batch, "micro_batch": batch, "precision": precision}
    keys |= {"policy.reset_action_heads": False, "recompute": "none", "optimizer.warmup_steps": 0}
    if shape == "droid":
        keys |= {"policy.prompt_cache_gib": 0, "data.windows_per_span": 1}
    if devices.current().type == "cpu":
        keys |= {"loader_threads": 1}
    recipe = settings.load("recipe", f"nano-{shape}", Recipe, keys)
    job = plan_job(recipe, [Dataset(data)], scratch / shape)
    recipe.policy.export(job.spec, 0, "lerobot", scratch / shape / "lerobot")
    return job, scratch / shape / "lerobot"


def measure(make, repeats):
    sys.stdout = sys.stderr
    work, device = make(), devices.current()
    about = work()  # it compiles, and the optimizer takes its memory
    peak, seconds = tracing.peak_tensor_bytes(work, device), []
    for _ in range(repeats):
        start = time.perf_counter()
        about = work()
        devices.synchronize(device)
        seconds.append(time.perf_counter() - start)
    return about | {"seconds": statistics.median(seconds or [math.nan]), "bytes": peak}


class Bench:
    def __init__(self, repeats, peak_flops):
        self.repeats, self.peak_flops = repeats, peak_flops
        print(f"{'case':<11}{'side':<42}{'seconds':>9}{'peak MiB':>10}{'of peak FLOPs':>15}")

    def run(self, case, side, make, *arguments, timed=True, **options):
        repeats, work = self.repeats * timed, partial(make, *arguments, **options)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            found = process.submit(measure, work, repeats).result()
        share = f"{found['flops'] / found['seconds'] / self.peak_flops:.0%}" if "flops" in found else ""
        if set(found.get("recompute", ())) - {"none"}:
            side += f", recomputing {'/'.join(found['recompute'])}"
        print(
            f"{case:<11}{side:<42}{found['seconds']:>9.2f}{found['bytes'] / 2**20:>10.0f}{share:>15}",
            flush=True,
        )
        return found

    def lerobot(self, case, make, *arguments, **options):
        ways = {"LeRobot": False, "LeRobot, compiled": True}
        return [self.run(case, side, make, *arguments, compiled=way, **options) for side, way in ways.items()]


def speed(ours, theirs):
    return min(one["seconds"] for one in theirs) / ours["seconds"]


def compare(bench, cases, prepared):
    libero = prepared("libero") if cases & {"libero", "memory", "inference"} else None
    if cases & {"libero", "memory"}:
        ours = bench.run("libero", "Embodia", train_sides.our_step, libero[0])
        theirs = bench.lerobot("libero", train_sides.their_step, *libero, recompute=False)
        yield "libero", speed(ours, theirs)
        yield "memory", min(one["bytes"] for one in theirs) / ours["bytes"]
    if "inference" in cases:
        ours = bench.run("inference", "Embodia", train_sides.our_chunk, libero[0])
        yield "inference", speed(ours, bench.lerobot("inference", train_sides.their_chunk, *libero))
    if "droid" in cases:
        droid = prepared("droid")
        ours = bench.run("droid", "Embodia", train_sides.our_step, droid[0])
        yield "droid", speed(ours, bench.lerobot("droid", train_sides.their_step, *droid, recompute=False))
    if "capped" in cases:
        # With fewer layers the peak comes while pictures are encoded, and no recomputation lowers it.
        droid = prepared("droid", least_layers=6)
        free = bench.lerobot("uncapped", train_sides.their_step, *droid, recompute=False, timed=False)
        theirs = bench.lerobot("capped", train_sides.their_step, *droid, recompute=True)
        # Halfway between the least that LeRobot needs without recomputing and what it needs with.
        cap = (min(one["bytes"] for one in free) + min(theirs, key=lambda one: one["seconds"])["bytes"]) / 2
        ours = bench.run(
            "capped", "Embodia", train_sides.our_step, droid[0], recompute="auto", memory_gib=cap / 2**30
        )
        print(f"The cap is {cap / 2**20:.0f} MiB.")
        if min(one["bytes"] for one in free) <= cap or ours["bytes"] > cap:
            print(
                "No ratio for `capped`: the cap does not force LeRobot to recompute, or Embodia exceeds it."
            )
        else:
            yield "capped", speed(ours, [one for one in theirs if one["bytes"] <= cap])


def main():
    device = devices.current()
    cpu = device.type == "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--layers", type=int, default=3 if cpu else 6)
    parser.add_argument("--width", type=int, default=1024 if cpu else 4096)
    parser.add_argument("--repeats", type=int, default=3 if cpu else 10)
    parser.add_argument("--libero-batch", type=int, default=8 if cpu else 32)
    parser.add_argument("--droid-batch", type=int, default=1 if cpu else 4)
    options = parser.parse_args()
    precision = "float32" if cpu else "bfloat16"
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        os.environ["EMBODIA_HOME"] = str(scratch / "home")
        peak = devices.measure_flops(device, getattr(torch, precision), seconds=2)
        threads = torch.get_num_threads()
        print(f"{device.type}, {precision}, {threads} threads; products peak at {peak / 1e9:.0f} GFLOP/s")

        def prepared(shape, least_layers=1):
            batch, layers = getattr(options, f"{shape}_batch"), max(options.layers, least_layers)
            return prepare(
                scratch / f"{shape} {least_layers}", shape, batch, precision, layers, options.width
            )

        ratios = dict(compare(Bench(options.repeats, peak), set(options.cases), prepared))
    print(json.dumps({"ratios": {case: round(ratios[case], 2) for case in CASES if case in ratios}}))


if __name__ == "__main__":
    main()
