"""This module trains on ranks that torchrun started, and that it starts again after a failure.

The first rank runs the stage, and broadcasts to the others what they are to do: train a job, raise an error,
or return.
"""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch.distributed as dist

from embodia.errors import InputError
from embodia.platform import devices, progress, torch_compat, tracking
from embodia.platform.cluster import torchrun
from embodia.platform.cluster.ranks import from_first_rank
from embodia.platform.storage import locks
from embodia.stages.protocol import StageResult
from embodia.stages.train.launching import Launch, freeing_on_error
from embodia.stages.train.relay import Relay
from embodia.training import loop, out_of_memory
from embodia.training.job import TrainJob


class _Assignment(NamedTuple):
    """An assignment is a job for the other ranks, with their permit to write to its folder."""

    job: TrainJob
    permit: locks.Permit | None


type _Message = _Assignment | Exception | None  # None means that nothing is left to do


class FirstRank:
    """The first rank runs the stage, and never leaves the other ranks waiting for its word."""

    def __init__(self) -> None:
        self._others_listen = True

    def run(self, stage: Callable[[Launch], StageResult]) -> StageResult:
        """Run a stage, which is given the function that trains a job on all ranks."""
        try:
            result = stage(self._launch)
        except Exception as error:
            if self._others_listen:
                from_first_rank(_for_other_ranks(error))
            raise
        from_first_rank(None)
        return result

    def _launch(self, job: TrainJob, run: tracking.Run) -> None:
        job.stop_request.unlink(missing_ok=True)
        with progress.bar(job.STAGE, job.recipe.steps) as report:
            relay = Relay(job, run, report)
            if not torchrun.restarts():
                out_of_memory.forget(job)
            elif job.events.unread():  # or else the program has gone on to a run that is new
                relay.record_failure("torchrun restarted the ranks")
                last_heard = job.metrics.path.stat().st_mtime if job.metrics.path.exists() else time.time()
                job = replace(job, asked_at=last_heard, recovers=True)
            with relay.following():
                from_first_rank(_Assignment(job, locks.current_permit()))
                self._others_listen = False  # if training fails, they fail with it
                _train(job, permit=None)
                self._others_listen = True


def follow_first_rank() -> None:
    """Do what the first rank broadcasts, until it has finished the stage or has failed."""
    nothing: _Message = None
    while message := from_first_rank(nothing):
        if isinstance(message, Exception):
            raise message
        _train(message.job, message.permit)


def _train(job: TrainJob, permit: locks.Permit | None) -> None:
    try:
        with freeing_on_error(), locks.writing_under(permit):
            loop.train(job)
    except BaseException:
        torchrun.abandon_group()
        raise
    # The first rank must hold the folder until no rank writes, and may be slow with what it does last.
    torch_compat.set_timeout(devices.START_TIMEOUT, None)
    dist.barrier()


def _for_other_ranks(error: Exception) -> Exception:
    """Return an error that says the same, and is sure to survive pickling."""
    if isinstance(error, InputError):
        return InputError(str(error))
    return RuntimeError(f"The first rank failed ({type(error).__name__}: {error}).")
