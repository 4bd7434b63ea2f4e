"""This module holds the default sample source, which draws windows from a mix of data sets."""

from collections.abc import Iterator, Sequence
from itertools import count, zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch.distributed as dist

from embodia.datasets.mix import Mix
from embodia.datasets.windows import Window, Windows
from embodia.policies import Policy
from embodia.training.job import TrainJob
from embodia.training.layout import Layout
from embodia.training.prefetch import prefetched, thread_count
from embodia.training.source import SampleSource

_SAMPLE_STREAM = 1  # part of each sample's seed, so changing it changes every run's losses


class Draw(NamedTuple):
    """A draw is a window that the mix has chosen, and that is not decoded yet."""

    position: int  # in the run's stream of windows
    dataset: int
    window: Window


class DataMix(SampleSource):
    """The data mix samples the job's data sets. A step's samples depend on the seed and the step alone."""

    def __init__(self, job: TrainJob, layout: Layout, policy: Policy) -> None:
        self._recipe = job.recipe
        self._layout = layout
        self._policy = policy
        self._flops_by_dataset = [sample.flops for sample in job.workload.samples]
        windows = [tuple(map(self._usable, sides)) for sides in job.windows(policy.window)]
        self.training = [training for training, _ in windows]
        self._robots = [job.spec.robot_for(training.dataset.embodiment) for training in self.training]
        self.held_out = [
            (robot, held_out) for robot, (_, held_out) in zip(self._robots, windows, strict=True)
        ]
        self._mix = Mix(self.training, job.recipe.data, job.recipe.seed, job.splits)

    def _usable(self, windows: Windows) -> Windows:
        """Return the windows that samples can be made of."""
        return windows

    def batches(self, start_step: int) -> Iterator[list[Any]]:
        threads = thread_count(self._recipe)
        loads = self._draws(start_step)
        return prefetched(self._prepare, loads, threads, together=lambda draw: draw.window.span)

    def _draws(self, start_step: int) -> Iterator[list[Draw]]:
        """Yield this rank's windows, a load at a time."""
        batch = self._recipe.batch
        local_batch = self._layout.local_batch(dist.get_rank() // self._layout.sequence)
        for start in count(start_step * batch, batch):
            global_batch = self._global_batch(start)
            for load in local_batch.loads:
                positions = global_batch[load[0].start : load[-1].stop].tolist()
                yield [
                    Draw(position, dataset, window)
                    for position, (dataset, window) in zip(positions, self._mix.take(positions), strict=True)
                ]

    def _global_batch(self, start: int) -> np.ndarray:
        """Return the stream positions of the step that begins at `start`, ordered to even out the work."""
        positions = np.arange(start, start + self._recipe.batch)
        costs = self._costs(positions.tolist())
        return positions if costs is None else start + balanced_order(costs, self._layout)

    def _costs(self, positions: list[int]) -> list[float] | None:
        """Return the work of the samples at some positions, or None if there is nothing to even out."""
        if len(set(self._flops_by_dataset)) <= 1:
            return None
        return [self._flops_by_dataset[self._mix.locate(position)[0]] for position in positions]

    def _rng(self, position: int) -> np.random.Generator:
        return np.random.default_rng([self._recipe.seed, _SAMPLE_STREAM, position])

    def _prepare(self, draw: Draw) -> Any:
        return self._policy.prepare(self._robots[draw.dataset], draw.window, self._rng(draw.position))


def balanced_order(costs: Sequence[float], layout: Layout) -> np.ndarray:
    """Return a permutation of a batch under which all micro-batches cost about the same.

    Samples of equal cost keep their order, so windows that share decoded frames mostly stay together.
    """
    by_rank = [layout.local_batch(data_rank).micro_batches for data_rank in range(layout.data_parallel)]
    micro_batches = [micro_batch for concurrent in zip(*by_rank, strict=True) for micro_batch in concurrent]
    # The costs go round-robin to the micro-batches, the highest first.
    round_robin = [index for indices in zip_longest(*micro_batches) for index in indices if index is not None]
    cost_at_index = np.empty(len(costs))
    cost_at_index[round_robin] = sorted(costs, reverse=True)
    order = np.empty(len(costs), int)
    order[np.argsort(cost_at_index, kind="stable")] = np.argsort(costs, kind="stable")
    return order
