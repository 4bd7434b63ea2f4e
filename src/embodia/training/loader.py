"""Prepares this rank's samples ahead of time. Which they are depends on the seed and the step alone."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import batched, count, pairwise
from typing import Any

import numpy as np

from embodia.datasets.mix import Mix
from embodia.policies import Policy
from embodia.training.recipe import Recipe

_SAMPLES_PER_LOAD = 32


@dataclass(frozen=True)
class Share:
    """A rank's places in the global batch, as loads of micro-batches.

    A load is decoded together, and passes the policy's frozen parts together. Every rank has as many loads
    and micro-batches as every other, because each is a round of collectives.
    """

    loads: tuple[tuple[range, ...], ...]

    @classmethod
    def of(cls, recipe: Recipe, rank: int, ranks: int) -> "Share":
        most = -(-recipe.batch // ranks)
        micro_batch = min(recipe.micro_batch or most, most)
        passes = min(-(-most // micro_batch), recipe.batch // ranks)
        edges = [recipe.batch * (rank * passes + i) // (ranks * passes) for i in range(passes + 1)]
        per_load = max(max(_SAMPLES_PER_LOAD, recipe.data.windows_per_span) // micro_batch, 1)
        return cls(tuple(batched((range(*pair) for pair in pairwise(edges)), per_load)))

    @property
    def micro_batch(self) -> int:
        return max(len(places) for load in self.loads for places in load)

    @property
    def load_size(self) -> int:
        return max(sum(map(len, load)) for load in self.loads)


def load_samples(
    policy: Policy, robots: list[int], mix: Mix, recipe: Recipe, share: Share, done: int
) -> Generator[list[Any]]:
    """The loads of every step after the first `done`."""

    def prepare(positions: range) -> list[Any]:
        return [
            policy.prepare(robots[source], window, np.random.default_rng([recipe.seed, 1, position]))
            for position, (source, window) in zip(positions, mix.take(positions), strict=True)
        ]

    starts = count(done * recipe.batch, recipe.batch)
    loads = (range(start + load[0].start, start + load[-1].stop) for start in starts for load in share.loads)
    return prefetched(prepare, loads, recipe.loader_threads)


def prefetched[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Generator[Result]:
    """An ordered `map` that runs ahead. Decoding releases the interpreter's lock, so threads are enough."""
    pool = ThreadPoolExecutor(threads, thread_name_prefix="loader")
    futures: Iterator[Future[Result]] = (pool.submit(function, item) for item in items)
    pending: deque[Future[Result]] = deque()
    try:
        for future in futures:
            pending.append(future)
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
