"""This module sums gradients that travel as 8-bit integers. Rounding is random, so it adds no bias."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from embodia.platform import torch_compat

_BLOCK = 256  # values that share a scale
_LEVELS = 127  # on each side of zero


def pack(rows: Tensor, rng: torch.Generator) -> Tensor:
    """Quantise [rows, values] to int8 [rows, blocks, 256 + 4], where each block ends in its fp32 scale.

    A value that is not finite makes its whole block so.
    """
    padding = -rows.shape[1] % _BLOCK
    blocks = F.pad(rows.float(), (0, padding)).unflatten(1, (-1, _BLOCK))
    scales = blocks.abs().amax(dim=2, keepdim=True).div(_LEVELS).clamp(min=torch.finfo(torch.float32).tiny)
    # Stochastic rounding is floor(value / scale + u), with u uniform in [0, 1).
    levels = torch.rand(blocks.shape, generator=rng, device=rows.device).addcdiv_(blocks, scales).floor_()
    levels.clamp_(-_LEVELS, _LEVELS)
    return torch.cat([levels.to(torch.int8), scales.view(torch.int8)], dim=2)


def unpack(packed: Tensor, values: int) -> Tensor:
    """Turn what `pack` made back into fp32 [rows, values]."""
    scales = packed[..., _BLOCK:].contiguous().view(torch.float32)
    return (packed[..., :_BLOCK] * scales).flatten(1)[:, :values]


def reduce_scatter(values: Tensor, group: dist.ProcessGroup, rng: torch.Generator) -> Tensor:
    """Return this rank's shard of the group's sum of flat `values`.

    Each shard goes straight to the rank that owns it, so it is rounded only once, and summed in fp32.
    """
    shards = values.view(group.size(), -1)
    sent = pack(shards, rng)
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=group)
    return unpack(received, shards.shape[1]).sum(dim=0)


def all_reduce(values: Tensor, group: dist.ProcessGroup, rng: torch.Generator) -> Tensor:
    """Return the group's sum of flat `values`.

    The rank that summed a shard takes the rounded sum like the others, or the replicas would drift apart.
    """
    padding = -len(values) % group.size()
    shard = reduce_scatter(F.pad(values, (0, padding)), group, rng)
    sent = pack(shard[None], rng)
    received = sent.new_empty(group.size(), *sent.shape[1:])
    torch_compat.all_gather_single(received, sent, group=group)
    return unpack(received, len(shard)).flatten()[: len(values)]
