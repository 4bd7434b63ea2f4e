"""This module replaces FSDP2's all-gather and reduce-scatter, so that fewer bytes travel between nodes.

Each is split into a stage inside a node and a stage between nodes. The second can then run once in a step,
and not once for each micro-batch.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from embodia.platform import torch_compat
from embodia.platform.torch_compat import AllGather, Comm, ReduceScatter
from embodia.training.distributed import compression
from embodia.training.distributed.groups import Groups
from embodia.training.layout import Layout


class _PlainBuffers(Comm):
    """This base class gives FSDP2 ordinary tensors as a collective's buffers."""

    def allocate(self, size: Sequence[Any], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class HierarchicalAllGather(_PlainBuffers, AllGather):
    """This all-gather fetches one block's weights from other nodes only once in a step.

    The first call leaves a copy of the block spread over this node's ranks. Later calls stay inside the node.
    """

    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self._node_shard: Tensor | None = None  # this rank's part of the node's copy

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, async_op: bool = False
    ) -> None:
        if self._node_shard is None:
            self._node_shard = _all_gather(input_tensor, self._groups.inter_node)
        shard_size = len(input_tensor)
        nodes = len(self._node_shard) // shard_size
        # The shards arrive as [local rank, node, values], and FSDP2 wants them in the order of the ranks.
        shards = _all_gather(self._node_shard, self._groups.intra_node).view(-1, nodes, shard_size)
        output_tensor.view(nodes, -1, shard_size).copy_(shards.transpose(0, 1))

    def invalidate(self) -> None:
        """Drop the node's copy, which an optimizer step has made stale."""
        self._node_shard = None


class HierarchicalReduceScatter(_PlainBuffers, ReduceScatter):
    """This reduce-scatter sums one block's gradients over a node, a replica's nodes, and HSDP's replicas.

    If the layout retains gradients, their sum waits in fp32 on the rank or in the node until the step's last
    micro-batch, and FSDP2 is given zeros meanwhile.
    """

    def __init__(self, layout: Layout, groups: Groups, rng: torch.Generator) -> None:
        self.last_micro_batch = True
        self._layout = layout
        self._groups = groups
        self._rng = rng  # for the rounding of compressed gradients
        self._sum: Tensor | None = None

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> None:
        scope = self._layout.gradients
        gradients = input_tensor
        remaining_group: dist.ProcessGroup | None = group  # the replica's ranks that are yet to be summed
        if scope == "rank":
            gradients = self._accumulate(gradients)
        in_two_stages = scope == "node" or self._layout.compressed
        if in_two_stages and (self.last_micro_batch or scope != "rank"):
            gradients = self._sum_inside_node(gradients, shard_size=len(output_tensor))
            remaining_group = self._groups.inter_node
        if scope == "node":
            gradients = self._accumulate(gradients)
        if self.last_micro_batch or scope == "nobody":
            output_tensor.copy_(self._finish_sum(gradients, remaining_group))
        else:
            output_tensor.zero_()

    def _accumulate(self, gradients: Tensor) -> Tensor:
        """Add to the step's fp32 sum, and return it. The last micro-batch gets it in the original dtype."""
        total = gradients.to(torch.float32, copy=True) if self._sum is None else self._sum.add_(gradients)
        if self.last_micro_batch:
            self._sum = None
            return total.to(gradients.dtype)
        self._sum = total
        return total

    def _sum_inside_node(self, gradients: Tensor, shard_size: int) -> Tensor:
        """Return the node's sum of the shards that belong to this local rank in each node."""
        shards = gradients.view(-1, self._layout.shards_per_node, shard_size)  # [node, local rank, values]
        return _reduce_scatter(shards.transpose(0, 1).flatten(), self._groups.intra_node)

    def _finish_sum(self, gradients: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        """Return this rank's shard, summed over `group` and then over the replicas."""
        replicas = self._groups.replicas
        if self._layout.compressed:
            if group:
                gradients = compression.reduce_scatter(gradients, group, self._rng)
            if replicas:
                gradients = compression.all_reduce(gradients, replicas, self._rng)
            return gradients
        gradients = _reduce_scatter(gradients, group)
        if replicas:
            dist.all_reduce(gradients, group=replicas)
        return gradients


def _all_gather(shard: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    if group is None:
        return shard.clone()
    whole = shard.new_empty(len(shard) * group.size())
    torch_compat.all_gather_single(whole, shard, group=group)
    return whole


def _reduce_scatter(whole: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    if group is None:
        return whole
    shard = whole.new_empty(len(whole) // group.size())
    torch_compat.reduce_scatter_single(shard, whole, group=group)
    return shard
