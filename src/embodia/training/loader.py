"""Prepares this rank's samples ahead of time. A step's samples depend on the seed and the step alone."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count, zip_longest
from typing import Any

import numpy as np

from embodia.datasets.mix import Mix
from embodia.policies import Policy
from embodia.training.layout import Layout
from embodia.training.recipe import Recipe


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
            for load in layout.share(reader).loads:
                yield positions[load[0].start : load[-1].stop].tolist()

    def prepare(positions: list[int]) -> list[Any]:
        return [
            policy.prepare(robots[source], window, np.random.default_rng([recipe.seed, 1, position]))
            for position, (source, window) in zip(positions, mix.take(positions), strict=True)
        ]

    return prefetched(prepare, loads(), recipe.loader_threads)


def balanced(costs: Sequence[float], layout: Layout) -> np.ndarray:
    """An order of a batch in which all passes cost about the same, and neighbours mostly stay together."""
    rounds = zip(*(layout.share(reader).passes for reader in range(layout.readers)), strict=True)
    # Samples are dealt like cards, the dearest first.
    dealt = zip_longest(*(places for one_round in rounds for places in one_round))
    wanted = np.empty(len(costs))
    wanted[[place for turn in dealt for place in turn if place is not None]] = sorted(costs, reverse=True)
    order = np.empty(len(costs), int)
    order[np.argsort(wanted, kind="stable")] = np.argsort(costs, kind="stable")
    return order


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
