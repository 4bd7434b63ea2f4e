"""This module drives a worker pool from a thread, so that its owner can compute while the workers do."""

import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent import futures
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from threading import Thread
from typing import Any, Protocol

from embodia.platform.cluster.worker_pool import Fault, WorkerPool


class Jobs(Protocol):
    """This interface takes jobs one at a time, and gives a future for each."""

    size: int  # the number of workers

    @property
    def busy_seconds(self) -> float:
        """The time that workers have spent on jobs so far, summed over the workers."""

    def submit(self, job: Any) -> Future[Any]:
        """Queue a job. Its future gives the result, or the last `Fault` if the job was given up."""

    def wait(self, results: Sequence[Future[Any]], seconds: float) -> None:
        """Return when all these futures are done, or else after about `seconds`."""

    def faults(self) -> Iterator[tuple[Any, Fault]]:
        """Yield each try that has failed since the last call, with its job."""

    def notices(self) -> Iterator[str]:
        """Yield what there is to tell the user since the last call, such as that workers wait for a GPU."""

    def close(self) -> None:
        """End the workers, and drop the jobs that are not done."""


class _Closed(Exception):
    """This exception takes the thread out of the pool's loop."""


class BackgroundPool:
    """This class runs `Jobs` on a pool, whose watchdog goes on while the caller does other work."""

    def __init__(self, pool: WorkerPool, key: Callable[[Any], Hashable]) -> None:
        """Take over `pool`. `key` groups the jobs, as in `WorkerPool.run`."""
        self.size = pool.size
        self._pool = pool
        self._key = key
        self._submitted: SimpleQueue[tuple[Any, Future[Any]] | None] = SimpleQueue()  # None means the end
        self._faults: SimpleQueue[tuple[Any, Fault]] = SimpleQueue()
        self._notices: SimpleQueue[str] = SimpleQueue()
        self._futures: dict[int, Future[Any]] = {}  # by the id of each job that the pool has
        self._thread = Thread(target=self._work, name="pool", daemon=True)
        self._thread.start()

    @property
    def busy_seconds(self) -> float:
        return self._pool.busy_seconds

    def submit(self, job: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self._submitted.put((job, future))
        return future

    def wait(self, results: Sequence[Future[Any]], seconds: float) -> None:
        futures.wait(results, seconds)

    def faults(self) -> Iterator[tuple[Any, Fault]]:
        while not self._faults.empty():
            yield self._faults.get()

    def notices(self) -> Iterator[str]:
        while not self._notices.empty():
            yield self._notices.get()

    def close(self) -> None:
        self._submitted.put(None)
        self._thread.join()
        self._pool.close()

    def _work(self) -> None:
        """Run jobs until the end. After an error of the pool's, every job gets that error."""
        with suppress(_Closed):
            try:
                while True:
                    self._run_until_idle()
            except _Closed:
                raise
            except Exception as error:
                while True:
                    while self._futures:
                        self._futures.popitem()[1].set_exception(error)
                    self._take()

    def _run_until_idle(self) -> None:
        answers = self._pool.run([self._take()], self._key, arrivals=self._arrivals, say=self._notices.put)
        for job, answer in answers:
            if isinstance(answer, Fault):
                self._faults.put((job, answer))
            if not isinstance(answer, Fault) or answer.final:
                self._futures.pop(id(job)).set_result(answer)

    def _arrivals(self) -> Iterator[Any]:
        while not self._submitted.empty():
            yield self._take()

    def _take(self) -> Any:
        """Wait for the next job that is submitted, and return it."""
        submitted = self._submitted.get()
        if submitted is None:
            raise _Closed
        job, future = submitted
        self._futures[id(job)] = future
        return job


class InThisProcess:
    """This class runs `Jobs` while they are waited for, without a cluster and so without a watchdog."""

    size = 1

    def __init__(self, worker: Any) -> None:
        """Take a worker, which is called with each job and has a method `close`."""
        self.busy_seconds = 0.0
        self._worker = worker
        self._waiting: dict[Future[Any], Any] = {}  # the job of each future that is not done

    def submit(self, job: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self._waiting[future] = job
        return future

    def wait(self, results: Sequence[Future[Any]], seconds: float) -> None:
        """Run the jobs of these futures, and begin no further one after `seconds`."""
        started = time.monotonic()
        for future in results:
            if future in self._waiting:
                future.set_result(self._worker(self._waiting.pop(future)))
                if time.monotonic() - started >= seconds:
                    break
        self.busy_seconds += time.monotonic() - started

    def faults(self) -> Iterator[tuple[Any, Fault]]:
        yield from ()

    def notices(self) -> Iterator[str]:
        yield from ()

    def close(self) -> None:
        self._worker.close()
