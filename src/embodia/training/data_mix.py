"""This module holds the default sample source, which draws windows from a mix of data sets."""

from collections.abc import Iterator, Sequence
from itertools import count, zip_longest
from typing import Any

import numpy as np
import torch.distributed as dist

from embodia.datasets.dataset import Dataset
from embodia.datasets.mix import Mix, split
from embodia.datasets.windows import Window
from embodia.policies import Policy
from embodia.training.job import TrainJob
from embodia.training.layout import Layout
from embodia.training.prefetch import prefetched, thread_count
from embodia.training.source import SampleSource

type _Draw = tuple[int, int, Window]  # a position in the stream of windows, its data set, and its window


class DataMix(SampleSource):
    """The data mix has no state: a step's samples depend on the seed and the step alone."""

    def __init__(self, job: TrainJob, layout: Layout, policy: Policy) -> None:
        self._recipe = job.recipe
        self._layout = layout
        self._policy = policy
        self._costs = [sample.flops for sample in job.workload.samples]
        datasets = list(map(Dataset, job.data, job.cards))
        self._robots = [job.spec.robot_for(dataset.embodiment) for dataset in datasets]
        halves = [split(dataset, job.recipe.data, policy.window) for dataset in datasets]
        self.training = [training for training, _ in halves]
        self.held_out = [(robot, held_out) for robot, (_, held_out) in zip(self._robots, halves, strict=True)]
        self._mix = Mix(self.training, job.recipe.data, job.recipe.seed)

    def batches(self, start_step: int) -> Iterator[list[Any]]:
        threads = thread_count(self._recipe)
        return prefetched(self._prepare, self._draws(start_step), threads, together=lambda draw: draw[2].span)

    def _draws(self, start_step: int) -> Iterator[list[_Draw]]:
        """Yield this rank's windows, a load at a time."""
        batch = self._recipe.batch
        local_batch = self._layout.local_batch(dist.get_rank() // self._layout.sequence)
        for start in count(start_step * batch, batch):
            positions = np.arange(start, start + batch)
            if len(set(self._costs)) > 1:
                costs = [self._costs[self._mix.locate(position)[0]] for position in positions.tolist()]
                positions = start + balanced(costs, self._layout)
            for load in local_batch.loads:
                own = positions[load[0].start : load[-1].stop].tolist()
                yield [(position, *drawn) for position, drawn in zip(own, self._mix.take(own), strict=True)]

    def _prepare(self, draw: _Draw) -> Any:
        position, dataset, window = draw
        rng = np.random.default_rng([self._recipe.seed, 1, position])
        return self._policy.prepare(self._robots[dataset], window, rng)


def balanced(costs: Sequence[float], layout: Layout) -> np.ndarray:
    """An order of a batch in which all passes cost about the same, and neighbours mostly stay together."""
    rounds = zip(*(layout.local_batch(reader).micro_batches for reader in range(layout.readers)), strict=True)
    # Samples are dealt like cards, the dearest first.
    dealt = zip_longest(*(places for one_round in rounds for places in one_round))
    wanted = np.empty(len(costs))
    wanted[[place for turn in dealt for place in turn if place is not None]] = sorted(costs, reverse=True)
    order = np.empty(len(costs), int)
    order[np.argsort(wanted, kind="stable")] = np.argsort(costs, kind="stable")
    return order
