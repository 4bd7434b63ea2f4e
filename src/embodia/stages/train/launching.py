"""This module starts a job's ranks, watches them, and starts them again after a failure."""

import math
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

import torch

from embodia.checkpoints import resuming
from embodia.errors import InputError
from embodia.platform import devices, progress, tracking
from embodia.platform.cluster import nodes, ranks, termination
from embodia.platform.cluster.ray_train import RanksFailed
from embodia.platform.storage import files
from embodia.platform.storage.output import BOOKKEEPING
from embodia.stages.train.relay import SECONDS_BETWEEN_POLLS, Relay
from embodia.training import loop, out_of_memory
from embodia.training.estimate import layouts
from embodia.training.job import TrainJob

type Launch = Callable[[TrainJob, tracking.Run], None]  # trains a job to its end

_MOST_FAILURES_WITHOUT_PROGRESS = 5


class _Failures:
    """This class decides whether a job starts again after a failure."""

    def __init__(self, job: TrainJob) -> None:
        out_of_memory.forget(job)
        self._job = job
        self._memory_limit = math.inf
        self._furthest_step = 0
        self._without_progress = 0

    def allow_another_start(self, step: int, lost: bool) -> bool:
        """Count a failure, and tell whether to start again.

        `step` is the last that the failed start took, and `lost` says that a process or link died.
        """
        memory_limit = out_of_memory.limit(self._job)
        if memory_limit < self._memory_limit:  # the next start plans for less memory
            self._memory_limit = memory_limit
            return True
        if step > self._furthest_step:
            self._furthest_step = step
            self._without_progress = 0
        self._without_progress += 1
        may_mend = self._furthest_step > 0 or lost
        return may_mend and self._without_progress < _MOST_FAILURES_WITHOUT_PROGRESS


def in_this_process(job: TrainJob, run: tracking.Run) -> None:
    """Train as the only rank. It goes on after a lack of memory or a storage fault, which leave it sound."""
    failures = _Failures(job)
    with ranks.alone(), progress.bar(job.STAGE, job.recipe.steps) as report:
        while True:
            job.stop_request.unlink(missing_ok=True)
            relay = Relay(job, run, report)
            try:
                return _start_here(job, relay)
            except (out_of_memory.OutOfMemory, OSError) as error:
                if not failures.allow_another_start(relay.step, lost=isinstance(error, ConnectionError)):
                    raise
                relay.record_failure(str(error))
            job = replace(job, asked_at=relay.last_heard, recovers=True)


def _start_here(job: TrainJob, relay: Relay) -> None:
    """Train once, and leave the device and the compiler as a new process would find them."""
    try:
        # Until the run has started there is nothing to save.
        with freeing_on_error(), termination.deferred(unless=lambda: not relay.started), relay.following():
            loop.train(job)
    finally:
        if job.recipe.compile:
            torch.compiler.reset()
        devices.release_memory()


@contextmanager
def freeing_on_error() -> Iterator[None]:
    """Drop the variables of an error's tracebacks, which would keep the model in memory."""
    try:
        yield
    except BaseException as error:
        cause: BaseException | None = error
        while cause is not None:
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__context__
        raise


def with_ray(job: TrainJob, run: tracking.Run, workers: int | None, per_node: int | None) -> None:
    """Train on Ray. After a loss, the run goes on with the nodes that are left, and takes new ones."""
    progress.say("Starting the ranks.")
    wanted = ranks.wanted(workers, per_node)
    layouts.check(job.recipe, job.workload, wanted.count)
    job = replace(job, per_node=wanted.per_node)
    fewest = None  # ranks that the job fits on, once a start has reported it
    failures = _Failures(job)
    with progress.bar(job.STAGE, job.recipe.steps) as report, termination.deferred():
        while not termination.asked():
            job.stop_request.unlink(missing_ok=True)
            relay = Relay(job, run, report)
            attempt = wanted.launch(partial(loop.train, job), job.run / BOOKKEEPING / "ray", fewest)
            _watch(attempt, job, relay, wanted)
            fewest = relay.started.get("fewest_ranks", fewest)
            try:
                attempt.result()
            except InputError:
                if relay.started or fewest in (None, wanted.count):
                    raise
                progress.say(
                    f"The job does not fit the ranks that are left. It waits for all {wanted.count}."
                )
                fewest = None
            except RanksFailed as failure:
                if not failures.allow_another_start(relay.step, failure.lost):
                    raise
                relay.record_failure(str(failure))
            else:
                if any(saved.step >= job.recipe.steps for saved in resuming.readable(job.run)):
                    return
            nodes.wait_until_losses_are_known()
            job = replace(job, asked_at=relay.last_heard, recovers=True)


def _watch(attempt: Future[None], job: TrainJob, relay: Relay, wanted: ranks.Ranks) -> None:
    """Relay one start of the ranks until it ends, and ask the ranks to save and stop if there is a reason."""
    room_at_start = wanted.possible()
    finished = False
    stopping = False
    while not finished:
        finished = bool(wait([attempt], SECONDS_BETWEEN_POLLS).done)
        relay.poll()
        if termination.asked() and not relay.started:  # there is nothing to save yet
            raise KeyboardInterrupt
        if finished or stopping or not relay.started:
            continue
        reason = _reason_to_stop(relay, wanted, room_at_start)
        if reason:
            with suppress(OSError):
                files.write_json(job.stop_request, {})
                progress.say(reason)
                stopping = True


def _reason_to_stop(relay: Relay, wanted: ranks.Ranks, room_at_start: int) -> str | None:
    if termination.asked():
        return "Saving before the end."
    if nodes.leaving_hosts() & set(relay.started["hosts"]):
        return "Saving, because a node is about to leave."
    # Measured against the started ranks alone, room that another job has would be asked for again and again.
    if wanted.possible() > max(room_at_start, relay.started["ranks"]):
        return "Saving, to go on with more ranks."
    return None
