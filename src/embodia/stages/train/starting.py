"""This module chooses where a job's ranks run: in this process, on Ray, or as torchrun has started them."""

import os
from collections.abc import Callable
from functools import partial

import torch.distributed as dist

from embodia.errors import InputError
from embodia.platform import cluster, drivers, progress
from embodia.platform.cluster import ranks, termination, torchrun
from embodia.stages.protocol import StageResult
from embodia.stages.train import launching, under_torchrun

type Run = Callable[[int | None, launching.Launch], StageResult]  # takes the number of ranks, if it is known


def start(run: Run, wanted: int | None, per_node: int | None, on_ray: bool = False) -> StageResult | None:
    """Call `run` with the launcher for `wanted` ranks. Under torchrun, only the first rank gets a result.

    With `on_ray`, even a single local rank runs there, and claims its GPU.
    """
    if cluster.under_torchrun():
        return _start_under_torchrun(run, wanted)
    if cluster.is_private():  # elsewhere, each rank checks its own machine
        drivers.refuse_unusable_gpu()
    if on_ray or not ranks.is_one_local_rank(wanted):
        return run(wanted, partial(launching.with_ray, workers=wanted, per_node=per_node))
    if wanted and wanted > 1:
        progress.say(f"There is only one GPU for {wanted} workers, so one trains. The result is the same.")
    return run(1, launching.in_this_process)


def _start_under_torchrun(run: Run, wanted: int | None) -> StageResult | None:
    """Have the first rank run the stage, and the others train whatever it hands out."""
    started = int(os.environ["WORLD_SIZE"])
    if wanted not in (None, started):
        raise InputError(f"torchrun started {started} ranks, not {wanted}. Leave their number to it.")
    with torchrun.process_group(), termination.deferred():
        if dist.get_rank() == 0:
            return under_torchrun.FirstRank().run(partial(run, started))
        under_torchrun.follow_first_rank()
    return None
