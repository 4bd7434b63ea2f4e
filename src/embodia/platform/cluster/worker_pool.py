"""This module keeps long-lived Ray workers under a watchdog.

A worker that raises, crashes or hangs is replaced, and its job is run again.
"""

import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from embodia.errors import InputError, Unfinished
from embodia.platform import cluster, progress
from embodia.platform.cluster import nodes
from embodia.platform.cluster.connection import expect_death
from embodia.platform.cluster.faults import SERVICE, WORKER, Fault, Tracebacks
from embodia.platform.cluster.objects import Shared, WithBulk
from embodia.platform.cluster.worker import WARM_UP_SECONDS, Host, Location, assigned_a_gpu, expect, kill
from embodia.platform.storage import locks

__all__ = ["SERVICE", "WORKER", "Fault", "WorkerPool", "assigned_a_gpu", "expect"]

_TRIES = 3
_JOBS_PER_PROCESS = 200  # renderers leak memory on GPUs
_SECONDS_BETWEEN_PULSES = 0.5
_SECONDS_BEFORE_NOTICE = 60
_SECONDS_TO_KILL = 30
_GPU_FOR_SERVICE = 0.6  # over half, so that no two share a GPU; its workers take the rest
# Sums depend on how many threads share them, and results must not depend on the number of workers.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), "1")

type _Waiting = dict[Hashable, deque[tuple[Any, int]]]  # by key: each job, and the number of its next try


@dataclass
class _Actor:
    """This class holds what the pool knows of one worker or service."""

    handle: Any
    locating: Any  # Ray's reference to the answer to `locate`
    location: Location | None = None  # known once the process is up
    key: Hashable = None  # of its latest job
    jobs: int = 0


@dataclass
class _Running:
    """This class holds a job while a worker runs it."""

    job: Any
    tries: int
    result: Any  # Ray's reference
    bulk: Any  # Ray's reference to the part of the result that is never fetched here
    service: _Actor | None
    started: float = field(default_factory=time.monotonic)
    pulse: Any = None  # Ray's reference to a pulse that is not answered yet
    pulse_sent: float = field(default_factory=time.monotonic)


class WorkerPool:
    """A worker pool runs jobs on workers, each of which is `build()` and is called with a job.

    A service is `build_service()`, and is shared by several workers. If there are services, a worker is also
    given a function that asks its service. A service is slow to change between jobs of different keys, so its
    workers take jobs of one key together. A process that is silent for `patience` seconds counts as hung.

    Beside ranks that have claimed their nodes' cores, `beside_ranks` gives the number of GPUs that they left.
    """

    def __init__(
        self,
        build: Callable[[], Any],
        workers: int,
        build_service: Callable[[], Callable[[Any], Any]] | None = None,
        services: int = 0,
        *,
        patience: float,
        environment: Mapping[str, str] | None = None,
        beside_ranks: int | None = None,
    ) -> None:
        self.size = workers
        self._ray = cluster.connect()
        self._patience = patience
        self._permit = locks.current_permit()
        self._tracebacks = Tracebacks()
        self._finished_seconds = 0.0
        if beside_ranks is None:
            gpus = cluster.count("GPU")
            host = self._ray.remote(num_cpus=cluster.share(cluster.count("CPU"), workers + services))(Host)
        else:
            gpus = beside_ranks
            host = self._ray.remote(num_cpus=0, scheduling_strategy="SPREAD")(Host)

        def starter(build: Any, gpu_share: float, count: int, threads: int) -> Callable[[int], _Actor]:
            claim = round(gpu_share * cluster.share(gpus, count), 4) if gpus and count else 0
            claims_nothing = beside_ranks is not None and not claim

            def start(index: int) -> _Actor:
                place = {"scheduling_strategy": nodes.in_turn(index)} if claims_nothing else {}
                options = host.options(num_gpus=claim, max_concurrency=threads, **place)
                handle = options.remote(build, _ONE_THREAD | dict(environment or {}))
                return _Actor(handle, handle.locate.remote())

            return start

        self._new_service = starter(build_service, _GPU_FOR_SERVICE, services, threads=1)
        self._new_worker = starter(build, 1 - _GPU_FOR_SERVICE if services else 1.0, workers, threads=2)
        self._services = list(map(self._new_service, range(services)))
        self._workers: list[_Actor | None] = [None] * workers  # each starts when there is a job for it
        self._running: dict[int, _Running] = {}  # by the worker's index

    @property
    def busy_seconds(self) -> float:
        """The time that workers have spent on jobs so far, summed over the workers. Any thread may ask."""
        now = time.monotonic()
        unfinished = [now - running.started for running in self._running.copy().values()]
        return self._finished_seconds + sum(unfinished)

    def close(self) -> None:
        """End all workers and services."""
        for actor in self._actors():
            self._ray.kill(actor.handle)

    def run[Job](
        self,
        jobs: Sequence[Job],
        key: Callable[[Job], Hashable] = lambda _: None,
        wanted: Callable[[Job], bool] = lambda _: True,
        arrivals: Callable[[], Iterable[Job]] = tuple,
        say: Callable[[str], None] | None = None,
    ) -> Iterator[tuple[Job, Any]]:
        """Yield each job with its result, or with a Fault for each try that failed.

        After each fault, the waiting jobs that are no longer `wanted` are dropped. `arrivals` is called again
        and again while jobs run, and gives any that are to be added. `say` takes notices, which else go to
        the terminal.
        """
        waiting: _Waiting = defaultdict(deque)
        for job in jobs:
            waiting[key(job)].append((job, 1))
        idle_since = time.monotonic()
        while waiting or self._running:
            for job in arrivals():
                waiting[key(job)].append((job, 1))
            self._hand_out(waiting)
            if self._running:
                idle_since = time.monotonic()
            elif time.monotonic() - idle_since > _SECONDS_BEFORE_NOTICE:
                (say or progress.say)("The workers wait for the cluster to have a free core or GPU.")
                idle_since = math.inf
            for running, outcome in self._finished():
                if not isinstance(outcome, Fault):
                    yield running.job, outcome
                    continue
                fault = replace(outcome, final=running.tries == _TRIES)
                if not fault.final:
                    waiting[key(running.job)].appendleft((running.job, running.tries + 1))
                yield running.job, fault
                _drop_unwanted(waiting, wanted)

    def results[Job](self, jobs: Sequence[Job], failed: Callable[[Job], str]) -> Iterator[Any]:
        """Yield every job's result, or raise if one is given up. `failed` begins the sentence on a fault."""
        for job, answer in self.run(jobs):
            if not isinstance(answer, Fault):
                yield answer
                continue
            self._tracebacks.show(answer)
            if answer.final:
                raise Unfinished(f"{failed(job)}: {answer.summary}. Repeat the command to go on.")
            progress.say(f"{failed(job)}: {answer.summary}. Trying again.")

    def _actors(self) -> list[_Actor]:
        return [actor for actor in (*self._workers, *self._services) if actor]

    def _ready(self, reference: Any) -> bool:
        return bool(self._ray.wait([reference], timeout=0)[0])

    def _service_of(self, index: int) -> _Actor | None:
        return self._services[index % len(self._services)] if self._services else None

    def _hand_out(self, waiting: _Waiting) -> None:
        """Give waiting jobs to idle workers, and start as many workers as there are jobs for."""
        for actor in self._actors():
            if not actor.location and self._ready(actor.locating):
                actor.location = self._ray.get(actor.locating)
        unclaimed = sum(map(len, waiting.values()))
        for index, worker in enumerate(self._workers):
            service = self._service_of(index)
            if index in self._running or not waiting or (service and not service.location):
                continue
            if worker is None and unclaimed > 0:
                self._workers[index] = self._new_worker(index)
            unclaimed -= 1
            if worker and worker.location:
                self._give_job(index, worker, waiting)

    def _give_job(self, index: int, worker: _Actor, waiting: _Waiting) -> None:
        service = self._service_of(index)
        holder = service or worker
        keys = self._keys_for(holder, waiting)
        if not keys:
            return
        key = keys[0]
        job, tries = waiting[key].popleft()
        if not waiting[key]:
            del waiting[key]
        if key is not None:
            holder.key = key
        work = worker.handle.work_in_two_parts.options(num_returns=2)
        result, bulk = work.remote(job, service.handle if service else None, self._permit)
        self._running[index] = _Running(job, tries, result, bulk, service)

    def _keys_for(self, holder: _Actor, waiting: _Waiting) -> list[Hashable]:
        """Return the keys that `holder` may take, best first: its own, then those that nobody holds."""
        own = [key for key in (holder.key, None) if key in waiting]
        if own:
            return own
        if any(running.service is holder for running in self._running.values()):
            return []
        held = {actor.key for actor in self._services or self._workers if actor}
        return sorted(waiting, key=lambda key: key in held)

    def _finished(self) -> Iterator[tuple[_Running, Any]]:
        """Wait a moment, and yield each job that has ended with its result or its Fault."""
        starts = [actor.locating for actor in self._actors() if not actor.location]
        results = [running.result for running in self._running.values()]
        self._ray.wait([*starts, *results], timeout=_SECONDS_BETWEEN_PULSES)
        for index, running in list(self._running.items()):
            outcome = self._outcome(index, running)
            if outcome is None:
                continue
            del self._running[index]
            if isinstance(outcome, InputError):
                raise outcome
            self._finished_seconds += time.monotonic() - running.started
            if isinstance(outcome, WithBulk):
                outcome = replace(outcome, bulk=Shared(running.bulk))
            self._replace_spent(index, running, outcome)
            yield running, outcome

    def _outcome(self, index: int, running: _Running) -> Any:
        """Return what a job ended with, or None while it runs. This is the watchdog."""
        worker = self._workers[index]
        assert worker
        patience = self._patience if worker.jobs else max(self._patience, WARM_UP_SECONDS)
        try:
            if self._ready(running.result):
                return self._ray.get(running.result)
            if running.pulse is None:
                running.pulse = worker.handle.pulse.remote()
                running.pulse_sent = time.monotonic()
            elif self._ready(running.pulse):
                part, overdue = self._ray.get(running.pulse)
                running.pulse = None
                if overdue and not self._ready(running.result):
                    return Fault(part, "it hung")
            elif time.monotonic() - running.pulse_sent > patience:
                return Fault(WORKER, "its process stopped answering")
        except self._ray.exceptions.RayError as error:
            # A job's error is in its bulk too, and Ray prints any error that nobody has fetched.
            with suppress(self._ray.exceptions.RayError):
                self._ray.get(running.bulk, timeout=_SECONDS_BETWEEN_PULSES)
            return Fault.of_ray_error(WORKER, error)
        return None

    def _replace_spent(self, index: int, running: _Running, outcome: Any) -> None:
        """End a worker that failed or has done its share of jobs, and restart a service that failed."""
        worker = self._workers[index]
        assert worker
        worker.jobs += 1
        failed = isinstance(outcome, Fault)
        if failed:
            self._end(worker)
            self._workers[index] = None
        elif worker.jobs == _JOBS_PER_PROCESS:
            self._ray.kill(worker.handle)  # Ray takes a kill from outside for a crash, and tells the user so
            self._workers[index] = None
        service = self._service_of(index)
        # Another of its workers may have had the service restarted already.
        if failed and outcome.part == SERVICE and service and service is running.service:
            self._end(service)
            position = index % len(self._services)
            self._services[position] = self._new_service(position)

    def _end(self, actor: _Actor) -> None:
        """Kill an actor from outside, on its node: a stopped process does not act on Ray's request."""
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        assert actor.location
        expect_death(actor.location.worker_id)
        on_its_node = NodeAffinitySchedulingStrategy(actor.location.node_id, soft=False)
        killing = self._ray.remote(num_cpus=0, scheduling_strategy=on_its_node)(kill).remote(actor.location)
        self._ray.wait([killing], timeout=_SECONDS_TO_KILL)
        self._ray.kill(actor.handle)


def _drop_unwanted(waiting: _Waiting, wanted: Callable[[Any], bool]) -> None:
    for key in list(waiting):
        waiting[key] = deque((job, tries) for job, tries in waiting[key] if wanted(job))
        if not waiting[key]:
            del waiting[key]
