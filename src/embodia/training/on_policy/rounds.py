"""This module gives all ranks one view of the rollouts, which only the first rank orders and watches."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from embodia.errors import InputError, Unfinished
from embodia.platform.cluster import termination
from embodia.platform.cluster.board import Board
from embodia.platform.cluster.ranks import from_first_rank
from embodia.training.on_policy.collector import Collector, Order
from embodia.training.on_policy.job import ReinforceJob
from embodia.training.on_policy.weights import Weights
from embodia.training.on_policy.workers import Played
from embodia.training.source import Stopped

_SECONDS_BETWEEN_LOOKS = 1  # a collective that lasted as long as a round would count as hung


class Rollouts:
    """These are the rollouts of a job. Every rank calls the same methods, in the same order.

    Weights and orders mean something only on the first rank. The others get None and empty orders.
    """

    def __init__(self, job: ReinforceJob) -> None:
        self._job = job
        self._collector = Collector(job) if dist.get_rank() == 0 else None
        self._threads = torch.get_num_threads()
        if job.rollouts.workers != 0 and job.recipe.rollout.overlap:
            # Threads that share their cores with workers spend their time waiting for each other.
            torch.set_num_threads(max(self._threads // 2, 1))
        self._share: Callable[[Any], Any] = lambda blocks: blocks
        if dist.get_world_size() > 1:
            self._share = from_first_rank if job.rollouts.workers == 0 else Board().from_first_rank
        self._waited = 0.0
        self._measured_at = time.monotonic()
        self._busy_until_then = 0.0

    def close(self) -> None:
        """End the workers."""
        torch.set_num_threads(self._threads)
        if self._collector:
            self._collector.close()

    def wait_for_workers(self) -> None:
        """Wait until episodes can be ordered."""
        self._wait(self._collector.warm_up if self._collector else [], lambda: None)
        self.wait_shares()  # the start is nobody's wait for the other side

    def publish(self, version: str, tensors: Iterator[tuple[str, Tensor]]) -> Weights | None:
        """Offer weights to the workers. Every rank goes through `tensors`, which gathers them."""
        if self._collector:
            return self._collector.publish(version, tensors)
        for _ in tensors:
            pass
        return None

    def order_round(self, number: int, weights: Weights | None) -> Order:
        """Order a round of episodes to learn from."""
        return self._collector.order_round(number, weights) if self._collector and weights else []

    def order_evaluation(self, weights: Weights | None) -> Order:
        """Order an evaluation."""
        return self._collector.order_evaluation(weights) if self._collector and weights else []

    def collect(self, order: Order, meanwhile: Callable[[], None]) -> list[Played]:
        """Wait for an order, and return its summaries with references to its decisions.

        All ranks call `meanwhile` together, again and again, while they have nothing else to do.
        """
        self._wait(order, meanwhile)
        return self._share(self._collector.results(order) if self._collector else None)

    def wait_shares(self) -> dict[str, float]:
        """Return the shares of the time since the last call in which each side waited."""
        if not self._collector:
            return {}
        jobs = self._collector.jobs
        now = time.monotonic()
        busy = jobs.busy_seconds
        elapsed = now - self._measured_at
        playing = (busy - self._busy_until_then) / jobs.size
        waited = self._waited
        self._measured_at = now
        self._busy_until_then = busy
        self._waited = 0.0
        return {
            "learner_wait_share": min(waited / elapsed, 1),
            "rollout_wait_share": min(max(1 - playing / elapsed, 0), 1),
        }

    def _wait(self, order: Order, meanwhile: Callable[[], None]) -> None:
        """Return once an order is done, or raise `Stopped` on all ranks."""
        started = time.monotonic()
        while True:
            news = from_first_rank(self._news(order))
            if isinstance(news, Stopped):
                raise news
            if news:
                break
            meanwhile()
        self._waited += time.monotonic() - started

    def _news(self, order: Order) -> bool | Stopped:
        """Tell whether an order is done, or why to stop waiting for it."""
        if not self._collector:
            return False
        try:
            if self._collector.is_done(order, _SECONDS_BETWEEN_LOOKS):
                return True
        except (InputError, Unfinished) as error:
            return Stopped(error)
        return Stopped() if termination.asked() or self._job.is_asked_to_stop() else False
