"""Prepares this rank's samples ahead of time. A step's samples depend on the seed and the step alone."""

import os
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count, groupby, zip_longest
from typing import Any

import numpy as np

from embodia.datasets.mix import Mix
from embodia.datasets.windows import Window
from embodia.policies import Policy
from embodia.training.layout import Layout
from embodia.training.recipe import Recipe

_LOADS_AHEAD = 2
_MOST_THREADS = 32  # more would only fight over the GIL


def load_samples(
    policy: Policy,
    robots: list[int],
    mix: Mix,
    costs: Sequence[float],
    recipe: Recipe,
    layout: Layout,
    reader: int,
    done: int,
) -> Generator[list[Any]]:
    """The loads of every step after the first `done`. `costs` is the work for a sample of each data set."""

    def loads() -> Iterator[list[int]]:
        for start in count(done * recipe.batch, recipe.batch):
            positions = np.arange(start, start + recipe.batch)
            if len(set(costs)) > 1:
                positions = start + balanced([costs[mix.locate(p)[0]] for p in positions.tolist()], layout)
            for load in layout.local_batch(reader).loads:
                yield positions[load[0].start : load[-1].stop].tolist()

    def prepare(drawn: tuple[int, int, Window]) -> Any:
        position, source, window = drawn
        return policy.prepare(robots[source], window, np.random.default_rng([recipe.seed, 1, position]))

    drawn = ([(p, *one) for p, one in zip(load, mix.take(load), strict=True)] for load in loads())
    return prefetched(prepare, drawn, thread_count(recipe), together=lambda one: one[2].span)


def thread_count(recipe: Recipe) -> int:
    """Return how many threads load for this rank: by default its share of the cores, less one to train."""
    if recipe.loader_threads != "auto":
        return recipe.loader_threads
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(max(cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - 1, 2), _MOST_THREADS)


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


def prefetched[Item, Result](
    function: Callable[[Item], Result],
    loads: Iterable[Sequence[Item]],
    threads: int,
    together: Callable[[Item], object],
) -> Generator[list[Result]]:
    """Map `function` over each load, in order and ahead of time.

    Decoding releases the GIL, so threads suffice. They all share a load, so that more of them need no more
    memory. Neighbours for which `together` is equal go to one thread, because they share decoded frames.
    """
    pool = ThreadPoolExecutor(threads, thread_name_prefix="loader")
    pending: deque[list[Future[list[Result]]]] = deque()

    def prepare(items: list[Item]) -> list[Result]:
        return [function(item) for item in items]

    def oldest() -> list[Result]:
        return [result for future in pending.popleft() for result in future.result()]

    try:
        for load in loads:
            pending.append([pool.submit(prepare, list(items)) for _, items in groupby(load, together)])
            if len(pending) > _LOADS_AHEAD and sum(map(len, pending)) - len(pending[0]) >= threads:
                yield oldest()
        while pending:
            yield oldest()
    finally:
        if not sys.is_finalizing():  # by then the threads have ended, and the pool's own imports are gone
            pool.shutdown(cancel_futures=True)
