"""Starts a job's ranks and watches them. Under Ray, it starts them again after a failure."""

import time
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from functools import partial
from threading import Thread

import torch.distributed as dist

from embodia.checkpoints import resuming
from embodia.errors import InputError
from embodia.pipelines.output import BOOKKEEPING
from embodia.pipelines.train.relay import Relay
from embodia.platform import files, progress, ranks, termination, tracking
from embodia.training import loop, plan
from embodia.training.job import Job

_SECONDS_BETWEEN_RELAYS = 1
_MOST_FAILURES_WITHOUT_PROGRESS = 5


def with_ray(job: Job, run: tracking.Run, workers: int | None, per_node: int | None) -> None:
    """After a loss, the run goes on with the nodes that are left, and takes others as they come."""
    progress.say("Starting the ranks.")
    wanted = ranks.wanted(workers, per_node)
    plan.check(job.recipe, job.workload, wanted.count)
    job, fewest, furthest, fruitless = replace(job, per_node=wanted.per_node), None, 0, 0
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
                fruitless, furthest = 1 if relay.step > furthest else fruitless + 1, max(furthest, relay.step)
                if fruitless == _MOST_FAILURES_WITHOUT_PROGRESS or not (furthest or failure.lost):
                    raise
                relay.record_failure(str(failure))
            else:
                if resuming.readable(job.run)[-1].step >= job.recipe.steps:
                    return
            ranks.wait_for_verdicts()
            job = replace(job, asked_at=relay.last_heard, recovers=True)


def _watch(attempt: Future[None], job: Job, relay: Relay, wanted: ranks.Ranks) -> None:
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


def as_first_rank(job: Job, run: tracking.Run) -> None:
    """Under torchrun, which itself starts the ranks again after a failure."""
    job.stop_request.unlink(missing_ok=True)
    training: Future[None] = Future()
    with progress.bar("train", job.recipe.steps) as report:
        relay = Relay(job, run, report)
        if ranks.torchrun_restarts():
            relay.record_failure("torchrun restarted the ranks")
            last_heard = job.metrics.path.stat().st_mtime if job.metrics.path.exists() else time.time()
            job = replace(job, asked_at=last_heard, recovers=True)

        def follow() -> None:
            while not wait([training], _SECONDS_BETWEEN_RELAYS).done:
                relay.poll()
            relay.poll()

        follower = Thread(target=follow, daemon=True)
        follower.start()
        try:
            hand_out(job)
            loop.train(job)
        finally:
            training.set_result(None)
            follower.join()


def hand_out(job: Job | None) -> Job | None:
    """Every rank calls it, and gets the first rank's. None means that nothing is left to do."""
    handed = [job]
    dist.broadcast_object_list(handed)
    return handed[0]
