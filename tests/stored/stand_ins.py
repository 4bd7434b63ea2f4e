"""These stand in for Ray, a simulator, SAM 2 and a ResNet, both when an archive is made and in its tests."""

from types import SimpleNamespace

import numpy as np

from embodia import simulators
from embodia.datasets.convert.sources import open_source
from embodia.embodiment import Observation
from embodia.platform.storage import Source
from embodia.simulators import Status
from tests.datasets.helpers import numbered
from tests.eval import toy

STEPS = 4  # of a simulated episode


def _robot_of(recordings):
    return open_source(Source(recordings)).card.embodiment


def for_first_job(patch, recordings):
    """No cluster starts, and every policy solves the simulator, which has the robot of the recordings."""
    from tests.lineage.test_lineage import in_this_process

    in_this_process(patch, _robot_of(recordings))


def for_later_jobs(patch, recordings):
    """No cluster starts, and the policies act for themselves."""
    import torchvision

    from embodia.policies import sam2
    from embodia.stages.train import launching
    from embodia.training import loop

    class Simulator(toy.Simulator):
        embodiment = _robot_of(recordings)

        def start(self, scene_seeds, variation):
            return _Scenes(scene_seeds)

    toy.without_ray(patch)
    patch.setattr(simulators, "create", Simulator)
    patch.setattr(launching, "in_this_process", lambda job, *_, **__: loop.train(job))
    patch.setattr(sam2, "Tracker", lambda *_: SimpleNamespace(track=_left_halves))
    patch.setattr(torchvision.models, "resnet18", _narrow_resnet)


class _Scenes:
    """Every other seed succeeds whatever the policy does, so that no rounding can change an outcome."""

    def __init__(self, scene_seeds):
        self.instructions = ["Fold the towel"] * len(scene_seeds)
        self._succeeds = [seed % 20 == 0 for seed in scene_seeds]  # a scene's seed is ten times the episode's
        self._steps = [0] * len(scene_seeds)

    def observe(self, episodes):
        state = np.zeros(14, np.float32)
        return [Observation({"cam_high": numbered(self._steps[index])}, state) for index in episodes]

    def step(self, episodes, actions):
        statuses = []
        for index in episodes:
            self._steps[index] += 1
            is_over = self._steps[index] >= STEPS
            statuses.append(Status(is_over and self._succeeds[index], is_over))
        return statuses


def _left_halves(pictures, objects):
    for picture in pictures:
        masks = np.zeros((len(objects), *picture.shape[:2]), bool)
        masks[:, :, : picture.shape[1] // 2] = True
        yield masks


def _narrow_resnet(**_):
    """ACT takes only the last layer's features, and a real ResNet would fill 45 MB."""
    from torch import nn

    network = nn.Module()
    network.layer4 = nn.Conv2d(3, 4, kernel_size=2, stride=16)
    network.fc = nn.Linear(4, 1)
    return network
