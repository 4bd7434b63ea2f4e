"""The process groups of a layout."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import cast

import torch
import torch.distributed as dist

from embodia.platform import devices, torch_compat
from embodia.training.estimate import layouts
from embodia.training.layout import Cluster, Layout
from embodia.training.recipe import Recipe


def find_cluster(recipe: Recipe, device: torch.device, per_node: int | None, limit: float) -> Cluster:
    """Describe the ranks, each of which may use its free memory up to `limit` bytes. Every rank calls it.

    Nodes of different sizes count as several equal ones.
    """
    ranks = dist.get_world_size()
    here = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    free = devices.free_memory(device) // (here if device.type == "cpu" else 1)
    found = [(here, min(layouts.usable(recipe, free), limit))] * ranks
    dist.all_gather_object(found, found[0])
    sizes, memories = zip(*found, strict=True)
    return Cluster(ranks, math.gcd(per_node or 0, *sizes), min(memories))


class Groups:
    """Every rank builds all of them, in the same order."""

    def __init__(self, layout: Layout) -> None:
        self._made: dict[tuple[int, int], dist.ProcessGroup] = {}
        self._timeout = devices.START_TIMEOUT
        self.shard, self.frozen_shard = self._of(layout.shard), self._of(layout.frozen_shard)
        self.sequence = self._of_several(layout.sequence)
        # Of a copy's shards: those in this node, and those at this rank's place in every node.
        self.inside = self._of_several(layout.neighbours)
        self.across = self._of_several(layout.shard // layout.neighbours, stride=layout.neighbours)
        self.replicas = self._of_several(layout.replicas, stride=layout.shard)

    def _of_several(self, size: int, stride: int = 1) -> dist.ProcessGroup | None:
        return self._of(size, stride) if size > 1 else None

    def _of(self, size: int, stride: int = 1) -> dist.ProcessGroup:
        ranks = dist.get_world_size()
        if size == ranks and dist.group.WORLD:
            return dist.group.WORLD
        if (size, stride) not in self._made:
            firsts = [start + offset for start in range(0, ranks, size * stride) for offset in range(stride)]
            members = [list(range(first, first + size * stride, stride)) for first in firsts]
            own, _ = dist.new_subgroups_by_enumeration(members, devices.START_TIMEOUT)
            self._made[size, stride] = cast(dist.ProcessGroup, own)
        return self._made[size, stride]

    def set_timeout(self, seconds: float) -> None:
        self._timeout = timedelta(seconds=seconds)
        self._apply(self._timeout)

    @contextmanager
    def patient(self) -> Iterator[None]:
        """Allow for another rank's disk or compiler, which is slow and not hung."""
        self._apply(max(self._timeout, devices.START_TIMEOUT))
        yield
        self._apply(self._timeout)

    def _apply(self, timeout: timedelta) -> None:
        for group in (None, *self._made.values()):
            torch_compat.set_timeout(timeout, group)
