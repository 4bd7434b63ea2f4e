"""Attention over packed samples: each sees its own prompt and its own tokens, and no padding is computed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from embodia.platform import devices, torch_compat

# cuDNN builds a graph, and keeps it for good, for each number of keys in all and in the longest sample.
# Both follow the prompts, so both are rounded up. The kernel still attends by the exact lengths.
_STEP_OF_ALL_KEYS, _STEP_OF_MOST_KEYS = 512, 128


class Packing(NamedTuple):
    """Who attends to whom. Keys are numbered through the distinct prompts first, then through the tokens."""

    key_table: Tensor  # [samples, most keys], padded
    key_mask: Tensor
    query_table: Tensor  # [samples, most tokens], padded
    query_places: Tensor  # [tokens]: where each is in the flattened query table
    ragged: tuple[Tensor, Tensor, Tensor] | None  # all samples' keys end to end; where queries and keys start


def of_any_length(tensor: Tensor, dim: int) -> Tensor:
    """Tells torch.compile not to specialise on a size that follows the prompts."""
    torch._dynamo.maybe_mark_dynamic(tensor, dim)
    return tensor


def pack(
    text: Sequence[range], tokens: Sequence[int], device: torch.device, dtype: torch.dtype, ranks: int = 1
) -> Packing:
    """For samples with so many `tokens` each, whose prompts' keys are at `text`. It is made on the host.

    Each of `ranks` has an equal piece of every sample as its queries, and all ranks' pieces as its keys.
    """
    totals, lengths = np.array(tokens)[:, None], np.array([len(keys) for keys in text])[:, None]
    counts = -(-totals // ranks)
    token_starts, text_starts = (
        np.cumsum(counts)[:, None] - counts,
        np.array([k.start for k in text])[:, None],
    )
    slot = np.arange((totals + lengths).max())
    piece, within = np.divmod(slot - lengths, counts)
    own_keys = max(keys.stop for keys in text) + piece * counts.sum() + token_starts + within
    key_mask = slot < totals + lengths
    key_table = np.where(slot < lengths, text_starts + slot, own_keys) * key_mask
    query_mask = slot[: counts.max()] < counts

    def upload(values: np.ndarray) -> Tensor:
        return devices.upload(torch.from_numpy(values), device)

    ragged = None
    if devices.has_ragged_attention(device, dtype):
        query_starts, key_starts = (
            np.cumsum([0, *n[:, 0]], dtype=np.int32) for n in (counts, totals + lengths)
        )
        keys = np.pad(key_table[key_mask], (0, -key_mask.sum() % _STEP_OF_ALL_KEYS), constant_values=-1)
        ragged = (of_any_length(upload(keys), 0), upload(query_starts), upload(key_starts))
    return Packing(
        key_table=of_any_length(upload(key_table), 1),
        key_mask=of_any_length(upload(key_mask), 1),
        query_table=upload((token_starts + slot[: counts.max()]) * query_mask),
        query_places=upload(np.flatnonzero(query_mask)),
        ragged=ragged,
    )


def attend(q: Tensor, k: Tensor, v: Tensor, packing: Packing) -> Tensor:
    """Takes and returns [tokens, heads, head_dim]."""
    samples, most_tokens = packing.query_table.shape
    if packing.ragged is not None:  # the flash kernel takes lengths, and refuses a padding mask
        keys, query_starts, key_starts = packing.ragged
        most_keys = -(-packing.key_table.shape[1] // _STEP_OF_MOST_KEYS) * _STEP_OF_MOST_KEYS
        # The kernel leaves the gradients of spare keys unset. They go to a spare row, and end there.
        k, v = (F.pad(t, (0, 0, 0, 0, 0, 1))[keys] for t in (k, v))
        return torch_compat.varlen_attention(q, k, v, query_starts, key_starts, most_tokens, most_keys)
    uniform = len(q) == samples * most_tokens
    q = q.unflatten(0, (samples, most_tokens)) if uniform else q[packing.query_table]
    q, k, v = (t.transpose(1, 2) for t in (q, k[packing.key_table], v[packing.key_table]))
    mask = packing.key_mask[:, None, None] if samples > 1 else None  # one sample has no padding
    out = F.scaled_dot_product_attention(q, k, v, attn_mask=mask, enable_gqa=True)
    out = out.transpose(1, 2).flatten(0, 1)
    return out if uniform else out[packing.query_places]
