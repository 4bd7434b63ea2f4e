"""This benchmark measures weak scaling, in which each rank keeps its batch as ranks are added.

A step's time is the median from step 10 on.

It runs on the cluster at RAY_ADDRESS, or on this machine. Without --data it trains a shrunken Nano on made-up
recordings of DROID's shape. On a CPU, each rank is tied to one core.
"""

import argparse
import json
import os
import statistics
import tempfile
from contextlib import closing
from functools import partial

import psutil
import torch
import torch.distributed as dist

from benchmarks.train import write_model
from embodia.datasets.dataset import Dataset
from embodia.platform import cluster, devices
from embodia.platform.cluster import ranks
from embodia.platform.config import settings
from embodia.platform.storage import files, folders
from embodia.stages.train.stage import plan_job
from embodia.training.recipe import Recipe
from embodia.training.setup import build_trainer, choose_layout
from tests import robots

FIRST_TIMED_STEP = 10


def on_rank(job):
    if devices.current().type == "cpu":
        cores = sorted(os.sched_getaffinity(0))
        torch.set_num_threads(1)
        for thread in psutil.Process().threads():
            os.sched_setaffinity(thread.id, {cores[dist.get_rank() % len(cores)]})
    trainer = build_trainer(job, choose_layout(job))
    with closing(trainer):
        rows = [trainer.step() for _ in range(job.recipe.steps)]
    if dist.get_rank() == 0:
        job.metrics.rewrite(rows)


def seconds_per_step(job, count):
    ranks.wanted(count, None).launch(partial(on_rank, job), job.run / ".embodia/ray").result()
    rows = job.metrics.unread()[FIRST_TIMED_STEP - 1 :]
    return job.recipe.batch / statistics.median(row["samples_per_second"] for row in rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", help="by default 1, 2, 4 and so on")
    parser.add_argument("--recipe", default="nano-droid")
    parser.add_argument("--data", help="with it, the recipe's own model trains")
    parser.add_argument("--batch", type=int, help="of each rank; by default 32, or 1 on a CPU")
    parser.add_argument("--steps", type=int, help="by default 50, or 20 on a CPU")
    parser.add_argument("--scratch", help="a folder or URL that every node sees")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as local:
        scratch, gpus = files.location(options.scratch or local), cluster.count("GPU")
        counts = options.ranks or [2**power for power in range((gpus or cluster.count("CPU")).bit_length())]
        batch, keys = options.batch or (32 if gpus else 1), {"steps": options.steps or (50 if gpus else 20)}
        if not gpus:
            keys |= {"precision": "float32", "loader_threads": 1, "data.windows_per_span": 1}
        if not options.data:
            with folders.filling(scratch / "made") as made:
                write_model(made / "model", *((6, 4096) if gpus else (2, 512)))
                robots.make_dataset(made / "data", robots.DROID, episodes=3, frames=96, size=(360, 640))
            keys |= {"model": str(scratch / "made/model"), "policy.prompt_cache_gib": 0}
        datasets, seconds = [Dataset(options.data or scratch / "made/data")], {}
        print(f"{'ranks':>6}{'seconds':>10}{'samples/s':>11}{'efficiency':>12}")
        for count in counts:
            recipe = settings.load("recipe", options.recipe, Recipe, keys | {"batch": batch * count})
            job = plan_job(recipe, datasets, scratch / f"{count} ranks")
            took = seconds[count] = seconds_per_step(job, count)
            print(
                f"{count:>6}{took:>10.2f}{recipe.batch / took:>11.3f}{seconds[counts[0]] / took:>12.2%}",
                flush=True,
            )
    print(
        json.dumps({"ratios": {f"{n}_ranks": round(seconds[counts[0]] / seconds[n], 4) for n in counts[1:]}})
    )


if __name__ == "__main__":
    try:
        main()
    finally:
        cluster.disconnect()
