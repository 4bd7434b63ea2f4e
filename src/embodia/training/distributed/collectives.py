"""FSDP2's two collectives, split at the node's edge so that each crosses it once in a step."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp._fully_shard._fsdp_api import AllGather, Comm, ReduceScatter

from embodia.platform import torch_compat
from embodia.training.distributed import compression
from embodia.training.distributed.groups import Groups
from embodia.training.layout import Layout


class _Allocating(Comm):
    def allocate(self, size: Sequence[Any], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class Gather(_Allocating, AllGather):
    """A step's first gather leaves the block spread over this node's ranks. Later ones stay inside."""

    def __init__(self, groups: Groups) -> None:
        self.groups = groups
        self.held: Tensor | None = None  # stale after the optimizer's step

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, async_op: bool = False
    ) -> None:
        if self.held is None:
            self.held = _all_gather(input_tensor, self.groups.across)
        nodes, shard = len(self.held) // len(input_tensor), len(input_tensor)
        by_place = _all_gather(self.held, self.groups.inside).view(-1, nodes, shard)
        output_tensor.view(nodes, -1, shard).copy_(by_place.transpose(0, 1))


class Reduce(_Allocating, ReduceScatter):
    """Sums a block's gradients over a node, then over the nodes of a copy, then over HSDP's replicas.

    Until the step's last pass, the sum waits in fp32 with the layout's holder, and FSDP2 is given zeros.
    """

    def __init__(self, layout: Layout, groups: Groups, rng: torch.Generator) -> None:
        self.layout, self.groups, self.rng = layout, groups, rng
        self.last_micro_batch = True
        self._sum: Tensor | None = None

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> None:
        layout, groups, part, rest = self.layout, self.groups, input_tensor, group
        if layout.gradients == "rank":
            part = self._accumulated(part)
        in_two_stages = layout.gradients == "node" or layout.compressed
        if in_two_stages and (self.last_micro_batch or layout.gradients != "rank"):
            by_place = part.view(-1, layout.neighbours, len(output_tensor)).transpose(0, 1).flatten()
            part, rest = _reduce_scatter(by_place, groups.inside), groups.across  # type: ignore[assignment]
        if layout.gradients == "node":
            part = self._accumulated(part)
        if self.last_micro_batch or layout.gradients == "nobody":
            output_tensor.copy_(self._between_nodes(part, rest))
        else:
            output_tensor.zero_()

    def _accumulated(self, part: Tensor) -> Tensor:
        total = part.to(torch.float32, copy=True) if self._sum is None else self._sum.add_(part)
        self._sum = None if self.last_micro_batch else total
        return total.to(part.dtype) if self.last_micro_batch else total

    def _between_nodes(self, part: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        replicas = self.groups.replicas
        if self.layout.compressed:
            part = compression.reduce_scatter(part, group, self.rng) if group else part
            return compression.all_reduce(part, replicas, self.rng) if replicas else part
        part = _reduce_scatter(part, group)
        if replicas:
            dist.all_reduce(part, group=replicas)
        return part


def _all_gather(part: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    if group is None:
        return part.clone()
    whole = part.new_empty(len(part) * group.size())
    torch_compat.all_gather_single(whole, part, group=group)
    return whole


def _reduce_scatter(whole: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    if group is None:
        return whole
    part = whole.new_empty(len(whole) // group.size())
    torch_compat.reduce_scatter_single(part, whole, group=group)
    return part
