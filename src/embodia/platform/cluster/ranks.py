"""This module decides how many ranks a job has and where they run: in this process, or on Ray."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

from embodia.platform import cluster, devices, drivers, progress
from embodia.platform.cluster import nodes, ray_train
from embodia.platform.storage import locks
from embodia.wording import counted

_ACCELERATORS = ("GPU", "NPU", "HPU")  # as Ray calls them; the first covers NVIDIA's, AMD's and Intel's
_ROUNDING_MARGIN = 1e-6  # claims are fractions, so room for 3 ranks may come out as 2.9999999


def is_one_local_rank(workers: int | None) -> bool:
    """Tell whether a job has one rank, on this machine, which this process can be without Ray."""
    if not cluster.is_private() or (dist.is_initialized() and dist.get_world_size() > 1):
        return False
    gpus = torch.accelerator.device_count() if torch.accelerator.is_available() else 0
    if gpus:
        return min(workers or gpus, gpus) == 1
    return (workers or 1) == 1


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Make this process the only rank of a process group, unless it is one already."""
    if dist.is_initialized():
        yield
        return
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    os.environ.setdefault("NCCL_DEBUG_FILE", "/dev/stderr")  # its default, stdout, is for our JSON
    excepthook = sys.excepthook  # torch installs one that puts the rank before every line
    devices.join_ranks(store=dist.HashStore(), rank=0, world_size=1)
    sys.excepthook = excepthook
    try:
        yield
    finally:
        dist.destroy_process_group()


def from_first_rank[Value](value: Value) -> Value:
    """Return the first rank's `value`. Every rank calls this."""
    values = [value]
    dist.broadcast_object_list(values, src=0)
    return values[0]


def from_all_ranks[Value](value: Value) -> list[Value]:
    """Return each rank's `value`, in the order of the ranks. Every rank calls this."""
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@dataclass(frozen=True)
class Ranks:
    """This class holds the ranks that a job wants on Ray, and starts them."""

    count: int
    per_node: int | None = None
    accelerator: str | None = None  # settled once, or losing the last GPU node would move the job to CPUs

    def possible(self, free: bool = False) -> int:
        """Return how many of the ranks the cluster has room for: in all, or in what is `free` of jobs."""
        claim = {name: amount for name, amount in self._claim().items() if amount}
        room = 0
        for resources in nodes.free_resources() if free else _resources_of_nodes():
            fitting = min(resources.get(name, 0) / amount for name, amount in claim.items())
            room += int(fitting + _ROUNDING_MARGIN)
        return min(room, self.count)

    def launch(self, function: Callable[[], None], storage: Path, fewest: int | None = None) -> Future[None]:
        """Start `function` on all ranks, or with `fewest` on as many as there is room for. Return at once."""
        claim = self._claim()
        room = self.possible()
        needed = fewest or self.count
        if room < needed:
            progress.say(
                f"The cluster has room for {counted('rank', room)}. Training waits until it has {needed}."
            )
        if fewest:
            fewest = max(fewest, self.possible(free=True))  # Ray Train learns of a new node late
        permit = locks.current_permit()

        def on_rank() -> None:
            drivers.refuse_unusable_gpu(assigned=self.accelerator is not None)
            devices.select_rank_device()
            with locks.writing_under(permit):
                function()

        count = (fewest, self.count) if fewest and fewest < self.count else self.count
        return ray_train.start(on_rank, count, claim, storage)

    def _claim(self) -> dict[str, float]:
        """Return the resources that each rank asks for.

        Ray gives a rank as many threads as it claims cores, and a node's cores limit its number of ranks.
        """
        with_cores = [resources for resources in _resources_of_nodes() if resources.get("CPU")]
        per_node = None if cluster.is_private() else self.per_node
        kind = self.accelerator
        if kind:
            cores_per_rank = [
                node["CPU"] // (per_node or node[kind]) for node in with_cores if node.get(kind)
            ]
            return {"CPU": min(cores_per_rank, default=1), kind: 1}
        if not (cluster.is_private() or per_node):
            return {"CPU": 1}
        cores = int(min((node["CPU"] for node in with_cores), default=1))
        sharing = per_node or self.count
        return {"CPU": cores // sharing or cluster.share(cores, sharing)}


def wanted(workers: int | None, per_node: int | None) -> Ranks:
    """Return the ranks that a job wants on Ray. By default that is one for each accelerator, or else one."""
    kind = next((kind for kind in _ACCELERATORS if cluster.count(kind)), None)
    accelerators = cluster.count(kind) if kind else 0
    if workers and cluster.is_private():
        if 0 < accelerators < workers:
            progress.say(
                f"This machine has only {counted('GPU', accelerators)} for {workers} workers, so each GPU "
                "gets one. The result is the same."
            )
            return Ranks(accelerators, accelerator=kind)
        if per_node and per_node < workers:
            progress.say("RAY_ADDRESS is not set, so all ranks run on this machine, grouped as if in nodes.")
    if not (kind or cluster.is_private()):
        progress.say("The cluster has no accelerator now, so this trains on its CPUs.")
    return Ranks(workers or accelerators or 1, per_node, kind)


def _resources_of_nodes() -> list[dict[str, float]]:
    return [node["Resources"] for node in nodes.usable()]
