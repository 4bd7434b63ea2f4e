"""This module spreads jobs that each need a whole model over a cluster's GPUs, or else over its cores."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any

from embodia.platform import cluster
from embodia.platform.cluster.worker_pool import WORKER, WorkerPool, expect

TIMEOUT_SECONDS = 3600  # for one step of a job, which may be to load a large model


def patiently[Item](items: Iterable[Item]) -> Iterator[Item]:
    """Yield the items, and tell the watchdog after each that the worker is not hung, however long the job."""
    for item in items:
        expect(WORKER, TIMEOUT_SECONDS)
        yield item


def run_jobs[Job](
    build: Callable[[], Callable[[Job], Any]],
    jobs: Sequence[Job],
    workers: int | None,
    failed: Callable[[Job], str],
) -> Iterator[Any]:
    """Yield the result of each job, in any order. `build` makes a worker, and `failed` names a job's fault.

    Where only one copy of the model would be busy, it runs in this process, and no cluster is started.
    """
    import torch

    if not jobs:
        return
    if workers is None and cluster.is_private() and min(len(jobs), torch.accelerator.device_count()) <= 1:
        yield from map(build(), jobs)
        return
    gpus = cluster.count("GPU")
    size = min(workers or gpus, gpus) if gpus else workers or cluster.count("CPU")
    with closing(WorkerPool(build, size, patience=TIMEOUT_SECONDS)) as pool:
        yield from pool.results(jobs, failed)
