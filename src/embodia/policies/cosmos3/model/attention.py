"""This module computes attention over packed samples, whose tokens lie end to end in one sequence.

Each token attends to its own sample's prompt and tokens, without a causal mask. Where the device has a flash
kernel for sequences of varying length, no padding is computed. Elsewhere, samples are padded and masked.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from embodia.arithmetic import ceil_div
from embodia.platform import devices, torch_compat

# cuDNN builds a graph, and keeps it for good, for each number of keys in all and in the longest sample.
# Both follow the prompts, so both are rounded up. The kernel still attends by the exact lengths.
_TOTAL_KEYS_MULTIPLE = 512
_MOST_KEYS_MULTIPLE = 128


class Packing(NamedTuple):
    """A packing says which queries attend to which keys.

    A segment is a run of queries that have the same keys: a whole sample, or one of its two parts if its
    first tokens are isolated. Keys are numbered through the distinct prompts first, and then through the
    samples' tokens.
    """

    key_table: Tensor  # [segments, most keys]: the indices of each segment's keys, padded with 0
    key_mask: Tensor  # [segments, most keys]: false in the padding
    query_table: Tensor  # [segments, most tokens]: the indices of each segment's queries, padded with 0
    query_places: Tensor  # [tokens]: where each query is in the flattened query table
    # The flash kernel takes the indices of all segments' keys end to end, padded with -1, and then where
    # each segment's queries and keys start, [segments + 1] each.
    ragged: tuple[Tensor, Tensor, Tensor] | None
    query_tokens: Tensor | None = None  # the indices of the tokens that are queries, unless all are


def mark_dynamic(tensor: Tensor, dim: int) -> Tensor:
    """Tell torch.compile not to specialise on a size that follows the prompts, and return the tensor."""
    torch_compat.maybe_mark_dynamic(tensor, dim)
    return tensor


def pack(
    prompts: Sequence[range],
    tokens: Sequence[int],
    device: torch.device,
    dtype: torch.dtype,
    ranks: int = 1,
    rank: int = 0,
    isolated: Sequence[int] | int = 0,
    queries: int | None = None,
) -> Packing:
    """Build the packing of a batch on the host, and upload it.

    For each sample, `prompts` has the indices of its prompt's keys, and `tokens` has its number of tokens.
    So many of its first tokens as `isolated` says do not attend to the later ones. Under sequence
    parallelism, each of `ranks` has an equal piece of every sample as its queries, and all ranks' pieces as
    its keys. `queries` serves `pack_last_tokens`.
    """
    pieces = np.array([ceil_div(count, ranks) for count in tokens])
    isolated_queries = (np.array(isolated) - rank * pieces).clip(0, pieces)
    # These are [samples, 2]: a segment for the isolated tokens, and one for the rest. Empty ones are dropped.
    sizes = np.stack([isolated_queries, (queries or pieces) - isolated_queries], axis=1)
    visible_tokens = np.stack(np.broadcast_arrays(isolated, tokens), axis=1)
    sample = np.nonzero(sizes)[0][:, None]

    # These are columns, [segments, 1], which broadcast against the slots of a table's row.
    prompt_starts = np.array([prompt.start for prompt in prompts])[sample]
    prompt_lengths = np.array([len(prompt) for prompt in prompts])[sample]
    piece_starts = (np.cumsum(pieces) - pieces)[sample]
    key_counts = prompt_lengths + visible_tokens[sizes > 0][:, None]
    query_counts = sizes[sizes > 0][:, None]
    query_starts = np.cumsum(query_counts)[:, None] - query_counts

    # A row of keys has the prompt, and then the sample's piece from each rank in turn.
    key_slots = np.arange(key_counts.max())
    key_rank, place_in_piece = np.divmod(key_slots - prompt_lengths, pieces[sample])
    first_token_key = max(prompt.stop for prompt in prompts)
    token_keys = first_token_key + key_rank * pieces.sum() + piece_starts + place_in_piece
    key_mask = key_slots < key_counts
    key_table = np.where(key_slots < prompt_lengths, prompt_starts + key_slots, token_keys)
    key_table[~key_mask] = 0

    query_slots = np.arange(query_counts.max())
    query_mask = query_slots < query_counts
    query_table = np.where(query_mask, query_starts + query_slots, 0)

    def upload(values: np.ndarray) -> Tensor:
        return devices.upload(torch.from_numpy(values), device)

    ragged = None
    if devices.has_ragged_attention(device, dtype):
        spare_keys = -key_mask.sum() % _TOTAL_KEYS_MULTIPLE
        keys = np.pad(key_table[key_mask], (0, spare_keys), constant_values=-1)
        ragged = (mark_dynamic(upload(keys), 0), upload(_offsets(query_counts)), upload(_offsets(key_counts)))
    return Packing(
        key_table=mark_dynamic(upload(key_table), 1),
        # A single segment does not read the mask, so the compiler would not see that its rows vary.
        key_mask=mark_dynamic(mark_dynamic(upload(key_mask), 0), 1),
        query_table=upload(query_table),
        query_places=upload(np.flatnonzero(query_mask)),
        ragged=ragged,
    )


def pack_last_tokens(
    prompts: Sequence[range], tokens: Sequence[int], count: int, device: torch.device, dtype: torch.dtype
) -> Packing:
    """Build a packing in which only each sample's last `count` tokens are queries. All tokens are keys."""
    packing = pack(prompts, tokens, device, dtype, queries=count)
    indices = (np.cumsum(tokens)[:, None] + np.arange(-count, 0)).flatten()
    mark_dynamic(packing.query_table, 1)  # so that all counts share one compiled block
    return packing._replace(query_tokens=mark_dynamic(devices.upload(torch.from_numpy(indices), device), 0))


def of_queries(x: Tensor, packing: Packing) -> Tensor:
    """Select the queries from [tokens, ...]."""
    return x if packing.query_tokens is None else x[packing.query_tokens]


def _offsets(counts: np.ndarray) -> np.ndarray:
    """Turn lengths, [segments, 1], into where each starts and where the last ends, [segments + 1]."""
    return np.cumsum([0, *counts[:, 0]], dtype=np.int32)


def attend(q: Tensor, k: Tensor, v: Tensor, packing: Packing) -> Tensor:
    """Compute grouped-query attention within each segment.

    `q` and the result are [tokens, heads, head_dim]. `k` and `v` are [keys, key_value_heads, head_dim].
    """
    segments, most_tokens = packing.query_table.shape
    if packing.ragged is not None:  # the flash kernel takes lengths, and refuses a padding mask
        keys, query_starts, key_starts = packing.ragged
        most_keys = ceil_div(packing.key_table.shape[1], _MOST_KEYS_MULTIPLE) * _MOST_KEYS_MULTIPLE
        # The kernel leaves the gradients of spare keys unset. They go to a spare row, and end there.
        k, v = (F.pad(t, (0, 0, 0, 0, 0, 1))[keys] for t in (k, v))
        return torch_compat.varlen_attention(q, k, v, query_starts, key_starts, most_tokens, most_keys)

    equally_long = len(q) == segments * most_tokens
    q = q.unflatten(0, (segments, most_tokens)) if equally_long else q[packing.query_table]
    # All three become [segments, heads, length, head_dim].
    q, k, v = (t.transpose(1, 2) for t in (q, k[packing.key_table], v[packing.key_table]))
    mask = packing.key_mask[:, None, None] if segments > 1 else None  # one segment has no padding
    out = F.scaled_dot_product_attention(q, k, v, attn_mask=mask, enable_gqa=True)
    out = out.transpose(1, 2).flatten(0, 1)
    return out if equally_long else out[packing.query_places]
