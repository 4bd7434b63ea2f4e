"""This module hides torch's private names, and the differences between 2.11 and 2.15, from other code.

It tests for features and not for version numbers, because NVIDIA's images ship pre-releases.
"""

import inspect
from collections.abc import Callable, Collection
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.fsdp._fully_shard import _fsdp_api
from torch.nn.attention import varlen
from torch.utils import _python_dispatch, _pytree

# Torch has no public names for these.
AllGather = _fsdp_api.AllGather
ReduceScatter = _fsdp_api.ReduceScatter
Comm = _fsdp_api.Comm
BatchNorm = nn.modules.batchnorm._BatchNorm
TorchDispatchMode = _python_dispatch.TorchDispatchMode
tree_flatten = _pytree.tree_flatten
tree_leaves = _pytree.tree_leaves
tree_map_only = _pytree.tree_map_only
foreach_add_ = torch._foreach_add_
foreach_lerp_ = torch._foreach_lerp_

# One function may be compiled this many times. Embodiments, modes, batch sizes and recomputation together
# need more than torch's eight graphs, past which it fails or runs eagerly.
_MAX_GRAPHS = 64


def _newest(module: Any, *names: str) -> Any:
    """Return the first of `names` that the module has. List the newest name first."""
    return next(getattr(module, name) for name in names if hasattr(module, name))


def _takes(function: Callable[..., Any], argument: str) -> bool:
    return argument in inspect.signature(function).parameters


all_gather_single = _newest(dist, "all_gather_single", "all_gather_into_tensor")
reduce_scatter_single = _newest(dist, "reduce_scatter_single", "reduce_scatter_tensor")
set_timeout = _newest(dist.distributed_c10d, "set_timeout", "_set_pg_timeout")

_functional_all_gather = _newest(functional, "all_gather_single", "all_gather_tensor")
_GROUPED_QUERIES = {"enable_gqa": True} if _takes(varlen.varlen_attn, "enable_gqa") else {}
_COMPILE_TAKES_LIMIT = _takes(torch.compile, "recompile_limit")


def local_shard(dtensor: Any) -> Tensor:
    """Return a DTensor's own storage on this rank, without the autograd node that `to_local` adds."""
    return dtensor._local_tensor


def maybe_mark_dynamic(tensor: Tensor, dim: int) -> None:
    """Ask torch.compile not to specialise on one size of a tensor."""
    torch._dynamo.maybe_mark_dynamic(tensor, dim)


def use_expandable_segments() -> None:
    """Let the GPU's allocator grow its segments. Unlike PYTORCH_ALLOC_CONF, this works at any time."""
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")


def all_gather_with_gradient(piece: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Return all ranks' pieces end to end. Backward gives each rank its part of the summed gradient."""
    return functional.wait_tensor(_functional_all_gather(piece, 0, group))


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_starts: Tensor,
    key_starts: Tensor,
    most_queries: int,
    most_keys: int,
) -> Tensor:
    """Run flash attention over packed sequences, in which several query heads may share a key head.

    `q`, `k` and `v` are [tokens, heads, head_dim], and the result has the shape of `q`. The starts are int32
    [sequences + 1], and end with the number of tokens. `most_queries` and `most_keys` bound one sequence.
    """
    out = varlen.varlen_attn(q, k, v, query_starts, key_starts, most_queries, most_keys, **_GROUPED_QUERIES)  # type: ignore[arg-type]
    assert isinstance(out, Tensor)
    return out


def compile_options(**options: Any) -> dict[str, Any]:
    """Return `options` for torch.compile, completed so that a function may have enough graphs."""
    if _COMPILE_TAKES_LIMIT:
        return options | {"recompile_limit": _MAX_GRAPHS}
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _MAX_GRAPHS)
    return options


@cache
def shards_mixed_dtypes() -> bool:
    """Tell whether FSDP2 can gather the parameters of one module in different dtypes."""
    from torch.distributed.fsdp import MixedPrecisionPolicy

    return _takes(MixedPrecisionPolicy, "param_dtype_override_fn")


def mixed_precision(
    dtype: torch.dtype, reduce_dtype: torch.dtype, in_fp32: Collection[nn.Parameter] = ()
) -> Any:
    """Return FSDP2's policy for these dtypes. `in_fp32` must be empty unless `shards_mixed_dtypes`."""
    from torch.distributed.fsdp import MixedPrecisionPolicy

    def override(parameter: nn.Parameter) -> torch.dtype | None:
        return torch.float32 if parameter in in_fp32 else None

    options: dict[str, Any] = {"param_dtype_override_fn": override} if in_fp32 else {}
    # Positions and timesteps must stay in fp32, so inputs are not cast.
    return MixedPrecisionPolicy(dtype, reduce_dtype, cast_forward_inputs=False, **options)


def reduce_unused_parameters(module: Any) -> None:
    """Let the ranks of a sharded module use different parameters, where FSDP2 allows it.

    Where it does not, every rank must use the same ones, as they do in Cosmos3 and LeRobot's policies.
    """
    if hasattr(module, "set_reduce_scatter_unused_params"):
        module.set_reduce_scatter_unused_params(True, recurse=False)
