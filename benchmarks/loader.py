"""This benchmark measures the CPU time that a training window costs, beside LeRobot's shuffled reader.

`spans` and `shuffled` read DROID windows (33 frames of three 640x360 cameras) as uint8 pictures.
`own_robot` reads shuffled windows of that recipe (17 frames of three 640x480 cameras), resizes them to its
view and augments them. It counts our augmentation too, although in training that runs on the GPU.
"""

import argparse
import json
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torchvision.transforms import v2

from benchmarks import peer
from embodia.datasets.dataset import Dataset
from embodia.datasets.mix import DataSettings, Mix, split
from embodia.platform import compiling
from embodia.platform.config import settings
from embodia.platform.storage.files import home
from embodia.stages.train.stage import plan_job, training_windows
from embodia.training.recipe import Recipe
from tests import robots

LOAD = 32  # windows that a rank takes at a time


def ours(root, recipe, data):
    mix = Mix([split(Dataset(root), data, recipe.policy.window)[0]], data, seed=0)

    def read(number):
        for _, window in mix.take(range(number * LOAD, (number + 1) * LOAD)):
            _ = window.task, window.states, window.actions
            _ = [window.pictures(camera.name) for camera in robots.DROID.cameras]

    return read


def lerobot(root, recipe, transforms=None):
    dataset = peer.open_dataset(root, recipe.policy.chunk, robots.DROID.fps, robots.DROID.cameras, transforms)
    order = np.random.default_rng(0).permutation(peer.whole_windows(dataset, recipe.policy.chunk))

    def read(number):
        held = [
            dataset[index]
            for index in order.take(range(number * LOAD, (number + 1) * LOAD), mode="wrap").tolist()
        ]
        del held

    return read


def droid(scratch, rounds):
    recipe = settings.load("recipe", "nano-droid", Recipe)
    root = robots.make_dataset(scratch / "droid", robots.DROID, episodes=4, frames=300, size=(360, 640))
    readers = {
        "lerobot": lerobot(root, recipe),
        "spans": ours(root, recipe, recipe.data),
        "shuffled": ours(root, recipe, DataSettings()),
    }
    costs = {name: [] for name in readers}
    for number in range(rounds + 1):  # the first round warms up
        for name, read in readers.items():
            costs[name].append(cost(read, [number]))
    median = {name: statistics.median(seconds[1:]) for name, seconds in costs.items()}
    show("DROID, LeRobot", median["lerobot"])
    return {name: show(f"DROID, {name}", median[name], median["lerobot"]) for name in ("spans", "shuffled")}


def our_views(root, recipe, run):
    """Return readers of windows as the trainer's loader prepares them, and as they are then augmented."""
    job = plan_job(recipe, [Dataset(root)], run)
    policy, windows = job.spec.build(torch.float32), training_windows(recipe, [Dataset(root)])
    device, mix = torch.device("cpu"), Mix(windows, recipe.data, seed=0)
    policy.load_for_training(
        device, windows, seed=0, compiled=not compiling.why_cannot_compile(device, torch.float32)
    )

    def prepare(number):
        drawn = mix.take(range(number * LOAD, (number + 1) * LOAD))
        return [
            policy.prepare(0, window, np.random.default_rng([number, n]))
            for n, (_, window) in enumerate(drawn)
        ]

    def augment(samples):
        for sample in samples:
            sample.augmentation(map(sample.transform.canvas.view, sample.pictures))

    warm_up = policy.prepare(0, windows[0].take([0])[0], np.random.default_rng(0))
    augment([warm_up])  # it compiles
    shutil.rmtree(home() / "cache")
    return lambda number: augment(prepare(number)), prepare, len(windows[0])


def own_robot(scratch, rounds):
    keys = {"model": "tiny", "policy.augment": True, "policy.pad_windows": False, "data.held_out": 0}
    recipe = settings.load("recipe", "own-robot", Recipe, keys)
    root = robots.make_dataset(scratch / "own", robots.DROID, episodes=2, frames=144, size=(480, 640))
    size = recipe.policy.robot.view_size
    # Resizing first is the cheapest order for LeRobot, and ours.
    crop = v2.RandomCrop([int(0.95 * side) for side in size])
    transforms = v2.Compose([v2.Resize(size), crop, v2.Resize(size), v2.ColorJitter(0.3, 0.4, 0.5, 0.08)])
    theirs = lerobot(root, recipe, transforms)
    whole, loader_only, windows = our_views(root, recipe, scratch / "run")
    loads = -(-windows // LOAD)

    theirs(0)
    first_load = cost(whole, [0])
    first_pass = (first_load + (loads - 1) * cost(whole, range(1, loads))) / loads
    later = [[cost(read, [loads + n]) for read in (theirs, whole, loader_only)] for n in range(rounds)]
    peer_cost, our_cost, loader_cost = map(statistics.median, zip(*later, strict=True))
    show("own-robot, LeRobot", peer_cost)
    show(f"own-robot, first {LOAD} windows", first_load, peer_cost)
    ratios = {
        "own_robot_first_pass": show("own-robot, first pass", first_pass, peer_cost),
        "own_robot": show("own-robot, later passes", our_cost, peer_cost),
    }
    show("  of which in the loader", loader_cost)
    cached, videos = (
        sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) / 2**20
        for folder in (home() / "cache", root / "videos")
    )
    print(f"The cache takes {cached:.0f} MiB of disk, and the videos {videos:.0f} MiB.")
    return ratios


def cost(read, loads):
    """Return the CPU seconds for one window, over all threads."""
    start = time.process_time()
    for number in loads:
        read(number)
    return (time.process_time() - start) / (LOAD * len(loads))


def show(name, seconds, peer_seconds=None):
    ratio = peer_seconds and round(peer_seconds / seconds, 2)
    print(f"{name:<30}{1000 * seconds:>17.1f}{ratio or '':>8}", flush=True)
    return ratio


def main():
    cases = {"droid": droid, "own_robot": own_robot}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    options, ratios = parser.parse_args(), {}
    torch.set_num_threads(1)  # as in a loader's worker; idle threads would spin, and count as CPU time
    print(f"{'reader':<30}{'CPU ms a window':>17}{'ratio':>8}")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["EMBODIA_HOME"] = f"{scratch}/home"
        for case in options.cases:
            ratios |= cases[case](Path(scratch), options.rounds)
    print(json.dumps({"ratios": ratios}))


if __name__ == "__main__":
    main()
