"""This module finds out which ranks there are, and builds the process groups of a layout."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import cast

import torch
import torch.distributed as dist

from embodia.platform import devices, torch_compat
from embodia.platform.cluster.ranks import from_all_ranks
from embodia.training.estimate import layouts
from embodia.training.layout import Cluster, Layout
from embodia.training.recipe import Recipe


def find_cluster(
    recipe: Recipe, device: torch.device, per_node: int | None, limit: float, reserved: int = 0
) -> Cluster:
    """Describe the ranks, each of which may use its free memory up to `limit` bytes. Every rank calls it.

    Nodes of different sizes count as several equal ones. `reserved` bytes of a GPU are left to others.
    """
    ranks = dist.get_world_size()
    node_size = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    free_bytes = devices.free_memory(device)
    if device.type == "cpu":
        free_bytes //= node_size  # the ranks of a node share its memory
    else:
        free_bytes = max(free_bytes - reserved, 0)
    this_rank = (node_size, min(layouts.usable_bytes(recipe, free_bytes), limit))
    node_sizes, usable_bytes = zip(*from_all_ranks(this_rank), strict=True)
    return Cluster(ranks, math.gcd(per_node or 0, *node_sizes), min(usable_bytes))


class Groups:
    """These are the process groups that this rank belongs to. Every rank builds them, in the same order.

    Apart from `shard`, `frozen_shard` and `alone`, a group is None where it would hold this rank alone.
    """

    def __init__(self, layout: Layout) -> None:
        self._subgroups: dict[tuple[int, int], dist.ProcessGroup] = {}  # by size and stride
        self._timeout = devices.START_TIMEOUT
        self.shard = self._group(layout.shard)
        self.frozen_shard = self._group(layout.frozen_shard)
        # Expert parallelism asks for the ranks that have the same samples, which is this one alone.
        self.alone = self._group(1) if layout.spreads_experts else None
        self.sequence = self._group_or_none(layout.sequence)
        # These two split `shard` into its ranks in this node, and those with this local rank in every node.
        self.intra_node = self._group_or_none(layout.shards_per_node)
        self.inter_node = self._group_or_none(layout.nodes_per_replica, stride=layout.shards_per_node)
        # These ranks hold the same shard as this one.
        self.replicas = self._group_or_none(layout.replicas, stride=layout.shard)

    def _group_or_none(self, size: int, stride: int = 1) -> dist.ProcessGroup | None:
        return self._group(size, stride) if size > 1 else None

    def _group(self, size: int, stride: int = 1) -> dist.ProcessGroup:
        """Split the world into groups of `size` ranks that lie `stride` apart, and return this rank's."""
        ranks = dist.get_world_size()
        if size == ranks and dist.group.WORLD:
            return dist.group.WORLD
        if (size, stride) not in self._subgroups:
            extent = size * stride
            first_ranks = [start + offset for start in range(0, ranks, extent) for offset in range(stride)]
            members = [list(range(first, first + extent, stride)) for first in first_ranks]
            group, _ = dist.new_subgroups_by_enumeration(members, devices.START_TIMEOUT)
            self._subgroups[size, stride] = cast(dist.ProcessGroup, group)
        return self._subgroups[size, stride]

    def set_timeout(self, seconds: float) -> None:
        """Set how long a collective of any group may take before it counts as hung."""
        self._timeout = timedelta(seconds=seconds)
        self._apply_timeout(self._timeout)

    @contextmanager
    def long_timeout(self) -> Iterator[None]:
        """Lengthen the timeout, to allow for another rank's disk or compiler, which is slow and not hung."""
        self._apply_timeout(max(self._timeout, devices.START_TIMEOUT))
        yield
        self._apply_timeout(self._timeout)

    def _apply_timeout(self, timeout: timedelta) -> None:
        for group in (None, *self._subgroups.values()):  # None is the world
            torch_compat.set_timeout(timeout, group)
