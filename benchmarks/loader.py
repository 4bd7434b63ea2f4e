"""Reading DROID windows (33 frames of three 640x360 cameras, 32 actions) beside LeRobot's shuffled reader.

The cost is CPU time for each window, over all threads, from the files to uint8 pictures in memory.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import peer, robots
from embodia.datasets.dataset import Dataset
from embodia.datasets.mix import DataSettings, Mix, split
from embodia.platform import settings
from embodia.training.recipe import Recipe

LOAD = 32  # windows that a rank takes at a time


def ours(root, recipe, data):
    mix = Mix([split(Dataset(root), data, recipe.policy.window)[0]], data, seed=0)

    def read(number):
        for _, window in mix.take(range(number * LOAD, (number + 1) * LOAD)):
            _ = window.task, window.states, window.actions
            _ = [window.pictures(camera.name) for camera in robots.DROID.cameras]

    return read


def lerobot(root, recipe):
    dataset = peer.open_dataset(root, recipe.policy.chunk, robots.DROID.fps, robots.DROID.cameras)
    order = np.random.default_rng(0).permutation(peer.whole_windows(dataset, recipe.policy.chunk))

    def read(number):
        held = [
            dataset[index]
            for index in order.take(range(number * LOAD, (number + 1) * LOAD), mode="wrap").tolist()
        ]
        del held

    return read


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    recipe = settings.load("recipe", "nano-droid", Recipe)
    with tempfile.TemporaryDirectory() as scratch:
        root = robots.make_dataset(
            Path(scratch) / "data", robots.DROID, episodes=4, frames=300, size=(360, 640)
        )
        readers = {
            "lerobot": lerobot(root, recipe),
            "spans": ours(root, recipe, recipe.data),
            "shuffled": ours(root, recipe, DataSettings()),
        }
        costs = {name: [] for name in readers}
        for number in range(rounds + 1):  # the first round warms up
            for name, read in readers.items():
                start = time.process_time()
                read(number)
                costs[name].append((time.process_time() - start) / LOAD)
    median = {name: statistics.median(seconds[1:]) for name, seconds in costs.items()}
    ratios = {name: round(median["lerobot"] / median[name], 2) for name in ("spans", "shuffled")}
    print(f"{'reader':<10}{'CPU ms a window':>17}{'ratio':>8}")
    for name, seconds in median.items():
        print(f"{name:<10}{1000 * seconds:>17.1f}{ratios.get(name, ''):>8}")
    print(json.dumps({"ratios": ratios}))


if __name__ == "__main__":
    main()
