"""The first rank's side of the run's journals. On the other ranks it does nothing."""

import math
import socket
import time
from collections import deque
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from embodia.platform import compiling
from embodia.platform.storage.files import is_remote
from embodia.training.estimate import layouts
from embodia.training.estimate.memory import peak_bytes
from embodia.training.job import TrainJob
from embodia.training.prefetch import thread_count
from embodia.training.trainer import Trainer

_SECONDS_BETWEEN_UPLOADS = 5
_STEPS_WATCHED, _TOLERABLE_WAIT = 10, 0.2  # the second is a share of those steps' time


class Reporter:
    def __init__(self, job: TrainJob, done: int) -> None:
        self._job, self._leads = job, dist.get_rank() == 0
        self._rows: list[dict[str, float | None]] = []
        self._written_at = -math.inf
        self._recent: deque[tuple[float, float]] = deque(maxlen=_STEPS_WATCHED)
        self._warned_of_waits = False
        if self._leads:  # the steps after the checkpoint are about to be taken again
            job.metrics.rewrite([row for row in job.metrics.unread() if row["step"] <= done])

    def event(self, name: str, **details: Any) -> None:
        if self._leads:
            self._job.events.append({"event": name, "time": round(time.time(), 1), **details})

    def started(self, trainer: Trainer) -> None:
        job, cluster, parameters = self._job, trainer.layout.cluster, trainer.optimizer.parameters
        hosts = [""] * cluster.ranks
        dist.all_gather_object(hosts, socket.gethostname())
        if not self._leads:
            return
        fewest = layouts.smallest(job.recipe, job.workload, cluster.per_node, cluster.memory) or cluster
        self.event(
            "started",
            step=trainer.optimizer.done,
            steps=job.recipe.steps,
            ranks=cluster.ranks,
            hosts=hosts[:: cluster.per_node],
            fewest_ranks=min(fewest.ranks, cluster.ranks),
            device=trainer.device.type,
            compiled=trainer.compiled,
            missing_compiler=job.compile_obstacle and compiling.missing_compiler(trainer.device),
            compile_obstacle=job.compile_obstacle,
            planned_bytes=peak_bytes(job.recipe, job.workload, trainer.layout),
            layout=trainer.layout.summary(),
            trainable_tensors=len(parameters),
            trainable_parameters=sum(parameter.numel() for parameter in parameters.values()),
        )

    def first_step(self, step: int) -> None:
        name = "seconds_to_recover" if self._job.recovers else "seconds_to_first_step"
        self.event("first_step", step=step, **{name: time.time() - self._job.asked_at})

    def watch_loader(self, measured: dict[str, float]) -> None:
        """Report, once, that recent steps spent much of their time waiting for data."""
        recipe = self._job.recipe
        self._recent.append((measured["data_wait_seconds"], recipe.batch / measured["samples_per_second"]))
        waited, seconds = map(sum, zip(*self._recent, strict=True))
        if (
            len(self._recent) == _STEPS_WATCHED
            and waited > _TOLERABLE_WAIT * seconds
            and not self._warned_of_waits
        ):
            self._warned_of_waits = True
            details = {"share": round(waited / seconds, 2), "loader_threads": thread_count(recipe)}
            self.event("waiting_for_data", step=measured["step"], **details)

    def metrics(self, measured: dict[str, float], urgent: bool) -> None:
        if not self._leads:
            return
        self._rows.append({name: value if math.isfinite(value) else None for name, value in measured.items()})
        due = time.monotonic() - self._written_at > _SECONDS_BETWEEN_UPLOADS
        if urgent or due or not is_remote(self._job.run):
            self._written_at = time.monotonic()
            with suppress(OSError):  # they go with the next
                self._job.metrics.append(*self._rows)
                self._rows = []

    def asked_to_stop(self) -> bool:
        with suppress(OSError):
            return self._leads and self._job.stop_request.exists()
        return False
