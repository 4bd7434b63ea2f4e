"""This module holds the side of a worker pool that runs in each worker's process."""

import math
import os
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import psutil

from embodia.errors import InputError
from embodia.platform import processes
from embodia.platform.cluster.faults import SERVICE, WORKER, Fault
from embodia.platform.cluster.objects import Local, WithBulk
from embodia.platform.storage import locks

WARM_UP_SECONDS = 300  # a process's first job also imports libraries and builds shaders


@dataclass
class _Phase:
    """A phase is what this process waits for at present, and until when."""

    part: str = WORKER
    deadline: float = math.inf
    least_seconds: float = WARM_UP_SECONDS  # that any wait is allowed


_phase = _Phase()


def expect(part: str, seconds: float) -> None:
    """Tell the pool's watchdog which part this worker is about to wait for, and how long that may take."""
    _phase.part = part
    _phase.deadline = time.monotonic() + max(seconds, _phase.least_seconds)


def assigned_a_gpu() -> bool:
    """Tell whether this process is a worker to which Ray gave a GPU, or a share of one."""
    ray = sys.modules.get("ray")
    return bool(ray and ray.is_initialized() and ray.get_runtime_context().get_accelerator_ids().get("GPU"))


class Location(NamedTuple):
    """A location names a worker's process, both to Ray and to the system of its node."""

    node_id: str
    worker_id: str
    pid: int
    create_time: float  # tells the process from a later one with the same pid


class Host:
    """A host is the Ray actor around a worker or a service. A second thread answers `pulse` during a job."""

    def __init__(self, build: Callable[[], Any], environment: Mapping[str, str]) -> None:
        os.environ.update(environment)
        self._build = build
        self._worker: Any = None
        # Ray gives each call to any of its threads, and an OpenGL context serves only the one that it is in.
        self._job_thread = ThreadPoolExecutor(max_workers=1)

    def locate(self) -> Location:
        """Return where this process runs."""
        import ray

        context = ray.get_runtime_context()
        process = psutil.Process()
        return Location(context.get_node_id(), context.get_worker_id(), process.pid, process.create_time())

    def pulse(self) -> tuple[str, bool]:
        """Return the part that the job waits for, and whether that wait is overdue."""
        return _phase.part, time.monotonic() > _phase.deadline

    def work(self, job: Any, service: Any = None, permit: locks.Permit | None = None) -> Any:
        """Run one job, and return its result, an InputError or a Fault. The first job builds the worker."""
        return self._job_thread.submit(self._work, job, service, permit).result()

    def _work(self, job: Any, service: Any, permit: locks.Permit | None) -> Any:
        try:
            with locks.writing_under(permit):
                self._worker = self._worker or self._build()
                if service:
                    return self._worker(job, partial(_ask, service))
                return self._worker(job)
        except InputError as error:
            return InputError(str(error))
        except _ServiceFailed as failure:
            return replace(failure.fault, part=_phase.part)
        except Exception as error:
            traceback.print_exc()  # into Ray's logs
            return Fault.of_exception(_phase.part, error)
        finally:
            _phase.deadline = math.inf
            _phase.least_seconds = 0

    def work_in_two_parts(self, job: Any, service: Any, permit: locks.Permit | None) -> tuple[Any, Any]:
        """Do as `work`, and return any bulk of the result apart from the rest. Ray stores the two apart."""
        result = self.work(job, service, permit)
        if isinstance(result, WithBulk):
            return replace(result, bulk=Local(None)), result.bulk.get()
        return result, None


class _ServiceFailed(RuntimeError):
    """This error carries a service's fault, with its traceback, through the worker that asked the service."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(fault.reason)
        self.fault = fault


def _ask(service: Any, request: Any) -> Any:
    import ray

    try:
        answer = ray.get(service.work.remote(request))
    except ray.exceptions.RayError as error:
        answer = Fault.of_ray_error(SERVICE, error)
    if isinstance(answer, InputError):
        raise answer
    if isinstance(answer, Fault):
        raise _ServiceFailed(answer)
    return answer


def kill(location: Location) -> None:
    """Kill a worker's process and its descendants. Call this on the worker's node."""
    try:
        process = psutil.Process(location.pid)
        if process.create_time() == location.create_time:
            processes.kill_trees([process])
    except psutil.Error:
        return  # it has ended already
