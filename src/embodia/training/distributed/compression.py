"""Sums of gradients that travel as 8-bit integers. Rounding is random, so its error has a mean of zero."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from embodia.platform import torch_compat

_BLOCK = 256  # values that share a scale
_LEVELS = 127


def pack(rows: Tensor, rng: torch.Generator) -> Tensor:
    """[rows, values] to int8 [rows, blocks, 256 + 4]. A value that is not finite makes its block so."""
    blocks = F.pad(rows.float(), (0, -rows.shape[1] % _BLOCK)).unflatten(1, (-1, _BLOCK))
    scales = blocks.abs().amax(dim=2, keepdim=True).div(_LEVELS).clamp(min=torch.finfo(torch.float32).tiny)
    levels = torch.rand(blocks.shape, generator=rng, device=rows.device).addcdiv_(blocks, scales).floor_()
    return torch.cat([levels.clamp_(-_LEVELS, _LEVELS).to(torch.int8), scales.view(torch.int8)], dim=2)


def unpack(packed: Tensor, values: int) -> Tensor:
    scales = packed[..., _BLOCK:].contiguous().view(torch.float32)
    return (packed[..., :_BLOCK] * scales).flatten(1)[:, :values]


def reduce_scatter(values: Tensor, group: dist.ProcessGroup, rng: torch.Generator) -> Tensor:
    """Each piece goes straight to its owner, so it is rounded once, and summed in fp32."""
    pieces = values.view(group.size(), -1)
    sent = pack(pieces, rng)
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=group)
    return unpack(received, pieces.shape[1]).sum(dim=0)


def all_reduce(values: Tensor, group: dist.ProcessGroup, rng: torch.Generator) -> Tensor:
    """The owner of a piece also takes the rounded sum, or the replicas would drift apart."""
    piece = reduce_scatter(F.pad(values, (0, -len(values) % group.size())), group, rng)
    sent = pack(piece[None], rng)
    received = sent.new_empty(group.size(), *sent.shape[1:])
    torch_compat.all_gather_single(received, sent, group=group)
    return unpack(received, len(piece)).flatten()[: len(values)]
