"""Long-lived Ray workers under a watchdog. One that crashes or hangs is replaced, and its job is rerun."""

import os
import sys
import time
import traceback
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import psutil

from embodia.errors import InputError, Unfinished
from embodia.platform import cluster, progress

WORKER, SERVICE = "worker", "service"  # what a fault is put down to

_TRIES = 3
_JOBS_PER_PROCESS = 200  # renderers leak memory on GPUs
_WARM_UP_SECONDS = 300  # a process's first job also imports libraries and builds shaders
_SECONDS_BEFORE_NOTICE = 60
_GPU_FOR_SERVICE = 0.6  # over half, so that no two share a GPU; its workers take the rest
# Sums depend on how many threads share them, and results must not depend on the number of workers.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), "1")

Call = Callable[[Any], Any]


@dataclass(frozen=True)
class Fault:
    part: str
    reason: str
    final: bool = False  # the job is given up


@dataclass
class _Phase:
    part: str = WORKER
    deadline: float = float("inf")
    at_least: float = _WARM_UP_SECONDS


_phase = _Phase()  # of this process


def expect(part: str, seconds: float) -> None:
    """A worker says what it is about to wait for, and how long that may take."""
    _phase.part, _phase.deadline = part, time.monotonic() + max(seconds, _phase.at_least)


def assigned_a_gpu() -> bool:
    """Tell whether this process is a worker to which Ray gave a GPU, or a share of one."""
    ray = sys.modules.get("ray")
    return bool(ray and ray.is_initialized() and ray.get_runtime_context().get_accelerator_ids().get("GPU"))


class _Host:
    """The actor. A second thread answers `pulse` while the first works."""

    def __init__(self, build: Callable[[], Any], environment: Mapping[str, str]) -> None:
        os.environ.update(environment)
        self._build, self._worker = build, None

    def locate(self) -> tuple[str, int, float]:
        import ray

        return ray.get_runtime_context().get_node_id(), os.getpid(), psutil.Process().create_time()

    def pulse(self) -> tuple[str, bool]:
        return _phase.part, time.monotonic() > _phase.deadline

    def work(self, job: Any, service: Any = None) -> Any:
        try:
            self._worker = self._worker or self._build()
            return self._worker(job, partial(_ask, service)) if service else self._worker(job)
        except InputError as error:
            return InputError(str(error))
        except Exception as error:
            traceback.print_exc()  # into Ray's logs
            return Fault(_phase.part, f"{type(error).__name__}: {error}")
        finally:
            _phase.deadline, _phase.at_least = float("inf"), 0


def _ask(service: Any, request: Any) -> Any:
    import ray

    answer = ray.get(service.work.remote(request))
    if isinstance(answer, InputError):
        raise answer
    if isinstance(answer, Fault):
        raise RuntimeError(answer.reason)
    return answer


def _kill_tree(pid: int, born: float) -> None:
    with suppress(psutil.Error):
        if (process := psutil.Process(pid)).create_time() == born:
            for one in [*process.children(recursive=True), process]:
                with suppress(psutil.Error):
                    one.kill()


@dataclass
class _Actor:
    handle: Any
    starting: Any  # the answer to `locate`, until it has come
    place: tuple[str, int, float] | None = None
    holds: Hashable = None  # the key of its latest job
    jobs: int = 0


@dataclass
class _Running:
    job: Any
    tries: int
    result: Any
    service: _Actor | None
    pulse: Any = None
    asked: float = field(default_factory=time.monotonic)


class WorkerPool:
    """Each worker is `build()`, called with a job. With services, it also gets a function that asks one.

    A service is `build_service()`, shared by several workers. It is slow to change between jobs of different
    keys, so they take jobs of one key together.
    """

    def __init__(
        self,
        build: Callable[[], Any],
        workers: int,
        build_service: Callable[[], Call] | None = None,
        services: int = 0,
        *,
        patience: float,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self._ray, self.size, self._patience = cluster.connect(), workers, patience
        cores, gpus = cluster.count("CPU"), cluster.count("GPU")
        actor = self._ray.remote(num_cpus=cluster.share(cores, workers + services))(_Host)

        def starter(build: Any, gpu_share: float, count: int, threads: int) -> Callable[[], Any]:
            claim = gpus and count and round(gpu_share * cluster.share(gpus, count), 4)
            options = actor.options(num_gpus=claim, max_concurrency=threads)
            return partial(options.remote, build, _ONE_THREAD | dict(environment or {}))

        self._new_service = starter(build_service, _GPU_FOR_SERVICE, services, 1)
        self._new_worker = starter(build, 1 - _GPU_FOR_SERVICE * bool(services), workers, 2)
        self._services = [self._start(self._new_service) for _ in range(services)]
        self._workers: list[_Actor | None] = [None] * workers  # each starts when there is a job for it
        self._running: dict[int, _Running] = {}

    def close(self) -> None:
        for actor in filter(None, [*self._workers, *self._services]):
            self._ray.kill(actor.handle)

    def run[Job](
        self,
        jobs: Sequence[Job],
        key: Callable[[Job], Hashable] = lambda _: None,
        wanted: Callable[[Job], bool] = lambda _: True,
    ) -> Iterator[tuple[Job, Any]]:
        """Yields each job with its result, or with a Fault for each try that failed.

        After each fault, the waiting jobs that are no longer `wanted` are dropped.
        """
        waiting: dict[Hashable, deque[tuple[Job, int]]] = defaultdict(deque)
        for job in jobs:
            waiting[key(job)].append((job, 1))
        idle_since = time.monotonic()
        while waiting or self._running:
            self._hand_out(waiting)
            if self._running:
                idle_since = time.monotonic()
            elif time.monotonic() - idle_since > _SECONDS_BEFORE_NOTICE:
                progress.say("Waiting for the cluster to free a core or a GPU.")
                idle_since = float("inf")
            starting = [a.starting for a in [*self._workers, *self._services] if a and not a.place]
            self._ray.wait([*starting, *(running.result for running in self._running.values())], timeout=0.5)
            for number, running in list(self._running.items()):
                if (outcome := self._outcome(number, running)) is None:
                    continue
                del self._running[number]
                if isinstance(outcome, InputError):
                    raise outcome
                self._after(number, running, outcome)
                if isinstance(outcome, Fault):
                    outcome = Fault(outcome.part, outcome.reason, final=running.tries == _TRIES)
                    if not outcome.final:
                        waiting[key(running.job)].appendleft((running.job, running.tries + 1))
                yield running.job, outcome
                for name in list(waiting) if isinstance(outcome, Fault) else ():
                    waiting[name] = deque(entry for entry in waiting[name] if wanted(entry[0]))
                    if not waiting[name]:
                        del waiting[name]

    def results[Job](self, jobs: Sequence[Job], failed: Callable[[Job], str]) -> Iterator[Any]:
        """For work that needs every job. `failed` begins the sentence that tells of a fault."""
        for job, answer in self.run(jobs):
            if not isinstance(answer, Fault):
                yield answer
            elif answer.final:
                raise Unfinished(f"{failed(job)}: {answer.reason}. Repeat the command to go on.")
            else:
                progress.say(f"{failed(job)}: {answer.reason}. Trying again.")

    def _start(self, new: Callable[[], Any]) -> _Actor:
        return _Actor(handle := new(), handle.locate.remote())

    def _ready(self, reference: Any) -> bool:
        return bool(self._ray.wait([reference], timeout=0)[0])

    def _is_up(self, actor: _Actor) -> bool:
        if not actor.place and self._ready(actor.starting):
            actor.place = self._ray.get(actor.starting)
        return bool(actor.place)

    def _service(self, number: int) -> _Actor | None:
        return self._services[number % len(self._services)] if self._services else None

    def _hand_out(self, waiting: dict[Hashable, deque[tuple[Any, int]]]) -> None:
        unclaimed = sum(map(len, waiting.values()))
        for starting in self._services:
            self._is_up(starting)
        for number, worker in enumerate(self._workers):
            service = self._service(number)
            is_up = worker and self._is_up(worker)
            if number in self._running or not waiting or (service and not service.place):
                continue
            if worker is None and unclaimed > 0:
                self._workers[number] = self._start(self._new_worker)
            unclaimed -= 1
            if worker and is_up and (keys := self._keys_for(service or worker, waiting)):
                job, tries = waiting[keys[0]].popleft()
                if not waiting[keys[0]]:
                    del waiting[keys[0]]
                if keys[0] is not None:
                    (service or worker).holds = keys[0]
                result = worker.handle.work.remote(job, service and service.handle)
                self._running[number] = _Running(job, tries, result, service)

    def _keys_for(self, holder: _Actor, waiting: Mapping[Hashable, Any]) -> list[Hashable]:
        """The best first: the one that it holds, then those that nobody holds."""
        if own := [key for key in (holder.holds, None) if key in waiting]:
            return own
        if any(running.service is holder for running in self._running.values()):
            return []
        held = {actor.holds for actor in self._services or self._workers if actor}
        return sorted(waiting, key=lambda key: key in held)

    def _outcome(self, number: int, running: _Running) -> Any:
        """None while the job runs."""
        worker = self._workers[number]
        assert worker
        try:
            if self._ready(running.result):
                return self._ray.get(running.result)
            if running.pulse is None:
                running.pulse, running.asked = worker.handle.pulse.remote(), time.monotonic()
            elif self._ready(running.pulse):
                (part, overdue), running.pulse = self._ray.get(running.pulse), None
                if overdue and not self._ready(running.result):
                    return Fault(part, "it hung")
            elif time.monotonic() - running.asked > max(self._patience, _WARM_UP_SECONDS * (not worker.jobs)):
                return Fault(WORKER, "its process stopped answering")
        except self._ray.exceptions.RayError:
            return Fault(WORKER, "its process died")
        return None

    def _after(self, number: int, running: _Running, outcome: Any) -> None:
        worker, failed = self._workers[number], isinstance(outcome, Fault)
        assert worker
        worker.jobs += 1
        if failed or worker.jobs == _JOBS_PER_PROCESS:
            self._end(worker)
            self._workers[number] = None
        if (
            failed
            and outcome.part == SERVICE
            and running.service
            and running.service is self._service(number)
        ):
            self._end(running.service)
            self._services[number % len(self._services)] = self._start(self._new_service)

    def _end(self, actor: _Actor) -> None:
        """From outside, on its node: a stopped process does not act on Ray's request to exit."""
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        assert actor.place
        node, pid, born = actor.place
        there = NodeAffinitySchedulingStrategy(node, soft=False)
        killing = self._ray.remote(num_cpus=0, scheduling_strategy=there)(_kill_tree).remote(pid, born)
        self._ray.wait([killing], timeout=30)
        self._ray.kill(actor.handle)
