"""CUDA's two ragged attention kernels, written out by their definition for the CPU.

All that lies above them then runs as on a GPU: `varlen_attn`, its gradient, and its compilation.
"""

from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple
from unittest.mock import patch

import torch

from embodia.platform import devices


class Call(NamedTuple):
    shape: tuple  # what cuDNN would build a graph for
    real_keys: int


@dataclass
class Calls:
    forward: list[Call] = field(default_factory=list)
    backward: int = 0


def _samples(q, k, v, query_starts, key_starts, most_queries, most_keys):
    """For each: its queries, its keys and values for every query head, and its scores."""
    assert q.dtype == k.dtype == v.dtype
    assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
    assert query_starts.dtype == key_starts.dtype == torch.int32
    assert query_starts.diff().max() <= most_queries <= query_starts[-1] == len(q)
    assert key_starts.diff().max() <= most_keys <= len(k) and key_starts[-1] <= len(k)
    k, v = (_cut(t.repeat_interleave(q.shape[1] // t.shape[1], dim=1), key_starts) for t in (k, v))
    for queries, keys, values in zip(_cut(q, query_starts), k, v, strict=True):
        yield queries, keys, values, queries @ keys.mT / q.shape[-1] ** 0.5


def _cut(packed, starts):
    return packed.float().transpose(0, 1).tensor_split(starts[1:].tolist(), dim=1)[:-1]


def _packed(pieces, like):
    """The gradients of a shared head add up. Rows past the last sample are left unset: here, NaN."""
    rows = torch.cat(pieces, dim=1).unflatten(0, (like.shape[1], -1)).sum(1).transpose(0, 1)
    packed = torch.full_like(like, torch.nan)
    packed[: len(rows)] = rows
    return packed


@contextmanager
def kernels():
    calls = Calls()

    def forward(q, k, v, query_starts, key_starts, most_queries, most_keys, dropout, causal, *_, **__):
        assert not (dropout or causal)
        calls.forward.append(Call((q.shape, k.shape, most_queries, most_keys), int(key_starts[-1])))
        samples = list(_samples(q, k, v, query_starts, key_starts, most_queries, most_keys))
        out = _packed([scores.softmax(-1) @ values for *_, values, scores in samples], q)
        totals = torch.cat([scores.logsumexp(-1) for *_, scores in samples], dim=1)
        return out, totals, *(torch.empty(0) for _ in range(3))

    def backward(gradient, q, k, v, out, totals, query_starts, key_starts, most_queries, most_keys, *_, **__):
        calls.backward += 1
        samples = _samples(q, k, v, query_starts, key_starts, most_queries, most_keys)
        kept = (_cut(t, query_starts) for t in (gradient, out, totals.T[..., None]))
        found = []
        for (queries, keys, values, scores), above, result, total in zip(samples, *kept, strict=True):
            weights = (scores - total).exp()
            slope = weights * (above @ values.mT - (above * result).sum(-1, True)) / q.shape[-1] ** 0.5
            found.append((slope @ keys, slope.mT @ queries, weights.mT @ above))
        return tuple(map(_packed, zip(*found, strict=True), (q, k, v)))

    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        patch.object(devices, "has_ragged_attention", return_value=True),
    ):
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield calls
