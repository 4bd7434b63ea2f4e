"""This module writes a run's metrics and events, from which the launcher learns how training goes."""

import math
import socket
import time
from collections import deque
from contextlib import suppress

import torch.distributed as dist

from embodia.platform import compiling
from embodia.platform.cluster.ranks import from_all_ranks
from embodia.platform.storage.files import is_remote
from embodia.training.estimate import layouts
from embodia.training.estimate.memory import peak_bytes
from embodia.training.job import TrainJob
from embodia.training.prefetch import thread_count
from embodia.training.trainer import Trainer

_SECONDS_BETWEEN_UPLOADS = 5
_STEPS_WATCHED = 10
_TOLERABLE_WAIT = 0.2  # the share of those steps' time that may go to waiting for data


class Reporter:
    """The reporter keeps a run's journals. Every rank has one, and only the first rank's writes."""

    def __init__(self, job: TrainJob, start_step: int) -> None:
        self._job = job
        self._is_first_rank = dist.get_rank() == 0
        self._unwritten: list[dict[str, float | None]] = []
        self._written_at = -math.inf
        self._recent_waits: deque[float] = deque(maxlen=_STEPS_WATCHED)
        self._recent_durations: deque[float] = deque(maxlen=_STEPS_WATCHED)
        self._warned_of_waits = False
        if self._is_first_rank:
            # The steps after the checkpoint are about to be taken again.
            job.metrics.rewrite([row for row in job.metrics.unread() if row["step"] <= start_step])

    def started(self, trainer: Trainer) -> None:
        """Report where training runs, and in which layout. Every rank calls it."""
        job = self._job
        cluster = trainer.layout.cluster
        hosts = from_all_ranks(socket.gethostname())
        if not self._is_first_rank:
            return
        smallest = (
            layouts.smallest_cluster(job.recipe, job.workload, cluster.per_node, cluster.memory) or cluster
        )
        missing_compiler = compiling.missing_compiler(trainer.device) if job.compile_obstacle else None
        parameters = trainer.optimizer.parameters
        self._job.report(
            "started",
            step=trainer.optimizer.done,
            steps=job.recipe.steps,
            ranks=cluster.ranks,
            hosts=hosts[:: cluster.per_node],
            fewest_ranks=min(smallest.ranks, cluster.ranks),
            device=trainer.device.type,
            compiled=trainer.compiled,
            missing_compiler=missing_compiler,
            compile_obstacle=job.compile_obstacle,
            planned_bytes=peak_bytes(job.recipe, job.workload, trainer.layout),
            layout=trainer.layout.summary(),
            trainable_tensors=len(parameters),
            trainable_parameters=sum(parameter.numel() for parameter in parameters.values()),
        )

    def first_step(self, step: int) -> None:
        """Report how long it took from the command, or from the last failure, to the end of a step."""
        name = "seconds_to_recover" if self._job.recovers else "seconds_to_first_step"
        self._job.report("first_step", step=step, **{name: time.time() - self._job.asked_at})

    def watch_loader(self, metrics: dict[str, float]) -> None:
        """Report, once, that recent steps spent much of their time waiting for data."""
        recipe = self._job.recipe
        self._recent_waits.append(metrics["data_wait_seconds"])
        self._recent_durations.append(recipe.batch / metrics["samples_per_second"])
        if self._warned_of_waits or len(self._recent_waits) < _STEPS_WATCHED:
            return
        waited = sum(self._recent_waits)
        elapsed = sum(self._recent_durations)
        if waited > _TOLERABLE_WAIT * elapsed:
            self._warned_of_waits = True
            self._job.report(
                "waiting_for_data",
                step=metrics["step"],
                share=round(waited / elapsed, 2),
                loader_threads=thread_count(recipe),
            )

    def metrics(self, metrics: dict[str, float], urgent: bool) -> None:
        """Append a step's metrics. An object store gets them every few seconds, unless they are `urgent`."""
        if not self._is_first_rank:
            return
        row = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        self._unwritten.append(row)
        due = time.monotonic() - self._written_at > _SECONDS_BETWEEN_UPLOADS
        if urgent or due or not is_remote(self._job.run):
            self.flush()

    def flush(self) -> None:
        """Write the metrics that are still waiting."""
        self._written_at = time.monotonic()
        if self._unwritten:
            with suppress(OSError):  # the rows then go with the next write
                self._job.metrics.append(*self._unwritten)
                self._unwritten = []

    def asked_to_stop(self) -> bool:
        """Tell whether the launcher has asked the run to stop. Only the first rank looks."""
        return self._is_first_rank and self._job.is_asked_to_stop()
