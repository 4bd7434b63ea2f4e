"""Plug-ins that make reinforcement learning cheap: the example policy, exploring, and two simulators."""

import json
import os
import time
from pathlib import Path

import numpy as np
import torch
from mlp_policy import MlpPolicy, MlpSettings
from reach_simulator import Reach, ReachScenes

from embodia.embodiment import Observation
from embodia.policies.exploring import Means, decide
from embodia.simulators import Setup, Status
from tests.robots import DROID


class ExploringSettings(MlpSettings):
    type: str = "exploring"

    def for_reinforcement(self):
        return self

    def build(self, spec, dtype):
        return ExploringPolicy(self, spec)


class ExploringPolicy(MlpPolicy):
    """Its decisions hold the whole observation, pictures and all."""

    feature_size = 4

    def explore(self, robot, situations, noise):
        means = self.act(robot, situations)
        decisions = [decide(s, s.history[-1], mean, noise) for s, mean in zip(situations, means, strict=True)]
        return np.stack([decision.action for decision in decisions]), decisions

    def load_trained(self, tensors):
        self.network.load_state_dict(dict(tensors))

    def encode_inputs(self, inputs):
        assert all(seen.pictures["top"].any() for seen in inputs)
        return [torch.tensor(seen.state) for seen in inputs]

    def means(self, encoded):
        states = torch.stack(encoded)
        return Means(self._predict(states), states)

    def flops_of_means(self, inputs):
        return self.flops(inputs)


class Watched(Reach):
    """The example simulator, with pictures of any `side`. It logs each block in `folder`.

    It hangs once if a file `hang` lies there, and fails for as long as one called `fail` does.
    """

    def __init__(self, task, options):
        super().__init__(task, options)
        self.folder = Path(options["folder"])
        self.side = options.get("side", 32)

    def start(self, scene_seeds, variation):
        with (self.folder / "blocks.jsonl").open("a") as log:
            network = str(Path("/proc/self/ns/net").readlink())
            print(json.dumps({"pid": os.getpid(), "seeds": list(scene_seeds), "network": network}), file=log)
        if (self.folder / "fail").exists():
            raise RuntimeError("The arm fell off")
        try:
            (self.folder / "hang").unlink()
        except FileNotFoundError:
            return _NoisyScenes(scene_seeds, self.side)
        time.sleep(600)


class _NoisyScenes(ReachScenes):
    def __init__(self, seeds, side):
        super().__init__(seeds)
        self.side = side

    def _render(self, index):
        return np.random.default_rng(index).integers(1, 256, (self.side, self.side, 3), np.uint8)


class Luck:
    """A DROID arm without rewards. An episode lasts 2 to 5 steps, and its last action decides success."""

    embodiment = DROID
    variations = ("nominal",)
    latches_success = True

    def __init__(self, task, options):
        self.instructions = ["fold the towel"]

    def setup(self):
        return Setup(backend="numpy", block_size=4, driver="numpy", versions={})

    def scene_seeds(self, seeds, variation):
        return list(seeds)

    def start(self, scene_seeds, variation):
        return _LuckScenes(scene_seeds)

    def close(self):
        pass


class _LuckScenes:
    def __init__(self, seeds):
        self.seeds = seeds
        self.instructions = ["fold the towel"] * len(seeds)
        self.steps_left = [2 + seed % 4 for seed in seeds]

    def observe(self, episodes):
        observations = []
        for index in episodes:
            rng = np.random.default_rng([self.seeds[index], self.steps_left[index]])
            pictures = {camera.name: rng.integers(0, 256, (54, 96, 3), np.uint8) for camera in DROID.cameras}
            observations.append(Observation(pictures, rng.random(8, np.float32)))
        return observations

    def step(self, episodes, actions):
        statuses = []
        for index, action in zip(episodes, actions, strict=True):
            self.steps_left[index] -= 1
            over = not self.steps_left[index]
            success = over and np.sin(5 * action[0]) > 0
            statuses.append(Status(success, over, truncated=over and not success))
        return statuses
