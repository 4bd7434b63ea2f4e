"""This module starts a job's ranks, watches them, and starts them again after a failure."""

import time
import traceback
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from threading import Event, Thread

import torch
import torch.distributed as dist

from embodia.checkpoints import resuming
from embodia.errors import InputError
from embodia.platform import devices, progress, tracking
from embodia.platform.cluster import ranks, termination
from embodia.platform.storage import files
from embodia.platform.storage.output import BOOKKEEPING
from embodia.stages.train.relay import Relay
from embodia.training import loop, out_of_memory
from embodia.training.estimate import layouts
from embodia.training.job import TrainJob

_SECONDS_BETWEEN_RELAYS = 1
_MOST_FAILURES_WITHOUT_PROGRESS = 5


class _Failures:
    """This class decides whether a job starts again after a failure."""

    def __init__(self, job: TrainJob) -> None:
        out_of_memory.forget(job)
        self._job, self._limit, self._furthest, self._fruitless = job, float("inf"), 0, 0

    def allow_another_start(self, step: int, lost: bool) -> bool:
        """`step` is the last that the failed start took, and `lost` says that a process or link died."""
        if (limit := out_of_memory.limit(self._job)) < self._limit:
            self._limit = limit
            return True
        self._fruitless = 1 if step > self._furthest else self._fruitless + 1
        self._furthest = max(self._furthest, step)
        return self._fruitless < _MOST_FAILURES_WITHOUT_PROGRESS and bool(self._furthest or lost)


def in_this_process(job: TrainJob, run: tracking.Run) -> None:
    """Train as the only rank. It goes on after a lack of memory or a storage fault, which leave it sound."""
    failures = _Failures(job)
    with ranks.alone(), progress.bar("train", job.recipe.steps) as report:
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
        with termination.deferred(unless=lambda: not relay.started), _following(relay):
            loop.train(job)
    except BaseException as error:
        cause: BaseException | None = error
        while cause is not None:  # their tracebacks hold the model
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__context__
        raise
    finally:
        if job.recipe.compile:
            torch.compiler.reset()
        devices.release_memory()


def with_ray(job: TrainJob, run: tracking.Run, workers: int | None, per_node: int | None) -> None:
    """After a loss, the run goes on with the nodes that are left, and takes others as they come."""
    progress.say("Starting the ranks.")
    wanted = ranks.wanted(workers, per_node)
    layouts.check(job.recipe, job.workload, wanted.count)
    job, fewest, failures = replace(job, per_node=wanted.per_node), None, _Failures(job)
    with progress.bar("train", job.recipe.steps) as report, termination.deferred():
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
            except ranks.RanksFailed as failure:
                if not failures.allow_another_start(relay.step, failure.lost):
                    raise
                relay.record_failure(str(failure))
            else:
                if resuming.readable(job.run)[-1].step >= job.recipe.steps:
                    return
            ranks.wait_for_verdicts()
            job = replace(job, asked_at=relay.last_heard, recovers=True)


def _watch(attempt: Future[None], job: TrainJob, relay: Relay, wanted: ranks.Ranks) -> None:
    # Not the ranks that start: room that another job has taken would be asked for again and again.
    room, finished, stopping = wanted.possible(), False, False
    while not finished:
        finished = bool(wait([attempt], _SECONDS_BETWEEN_RELAYS).done)
        relay.poll()
        if termination.asked() and not relay.started:  # there is nothing to save yet
            raise KeyboardInterrupt
        if finished or stopping or not relay.started:
            continue
        reasons = {
            "Saving before the end.": termination.asked(),
            "Saving, because a node is about to leave.": ranks.leaving_hosts() & set(relay.started["hosts"]),
            "Saving, to go on with more ranks.": wanted.possible() > max(room, relay.started["ranks"]),
        }
        if reason := next(filter(reasons.get, reasons), None):
            with suppress(OSError):
                files.write_json(job.stop_request, {})
                progress.say(reason)
                stopping = True


def as_first_rank(job: TrainJob, run: tracking.Run) -> None:
    """Under torchrun, which itself starts the ranks again after a failure."""
    job.stop_request.unlink(missing_ok=True)
    with progress.bar("train", job.recipe.steps) as report:
        relay = Relay(job, run, report)
        if ranks.torchrun_restarts():
            relay.record_failure("torchrun restarted the ranks")
            last_heard = job.metrics.path.stat().st_mtime if job.metrics.path.exists() else time.time()
            job = replace(job, asked_at=last_heard, recovers=True)
        else:
            out_of_memory.forget(job)
        with _following(relay):
            hand_out(job)
            loop.train(job)


@contextmanager
def _following(relay: Relay) -> Iterator[None]:
    """Relay the run's journals while this thread trains."""
    done = Event()

    def follow() -> None:
        while not done.wait(_SECONDS_BETWEEN_RELAYS):
            relay.poll()
        relay.poll()

    follower = Thread(target=follow, daemon=True)
    follower.start()
    try:
        yield
    finally:
        done.set()
        follower.join()


def hand_out(job: TrainJob | None) -> TrainJob | None:
    """Every rank calls it, and gets the first rank's. None means that nothing is left to do."""
    handed = [job]
    dist.broadcast_object_list(handed)
    return handed[0]
