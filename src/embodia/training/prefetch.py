"""This module prepares samples ahead of time, in threads."""

import os
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import groupby

from embodia.training.recipe import Recipe

_LOADS_AHEAD = 2
_FEWEST_THREADS = 2
_MOST_THREADS = 32  # more would only fight over the GIL


def thread_count(recipe: Recipe) -> int:
    """Return how many threads load for this rank: by default its share of the cores, less one to train."""
    if recipe.loader_threads != "auto":
        return recipe.loader_threads
    cores_per_rank = _available_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(max(cores_per_rank - 1, _FEWEST_THREADS), _MOST_THREADS)


def _available_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def prefetched[Item, Result](
    function: Callable[[Item], Result],
    loads: Iterable[Sequence[Item]],
    threads: int,
    together: Callable[[Item], object],
) -> Generator[list[Result]]:
    """Map `function` over each load (see `LocalBatch`), in order and ahead of time.

    Decoding releases the GIL, so threads suffice. They all share a load, so that more of them need no more
    memory. Neighbours for which `together` is equal go to one thread, because they share decoded frames.
    """
    pool = ThreadPoolExecutor(threads, thread_name_prefix="loader")
    pending: deque[list[Future[list[Result]]]] = deque()  # for each load, its tasks

    def prepare(items: list[Item]) -> list[Result]:
        return [function(item) for item in items]

    def finish_oldest() -> list[Result]:
        return [result for future in pending.popleft() for result in future.result()]

    try:
        for load in loads:
            pending.append([pool.submit(prepare, list(items)) for _, items in groupby(load, together)])
            # Enough tasks must stay behind the oldest load to keep every thread busy.
            later_tasks = sum(map(len, pending)) - len(pending[0])
            if len(pending) > _LOADS_AHEAD and later_tasks >= threads:
                yield finish_oldest()
        while pending:
            yield finish_oldest()
    finally:
        if not sys.is_finalizing():  # by then the threads have ended, and the pool's own imports are gone
            pool.shutdown(cancel_futures=True)
