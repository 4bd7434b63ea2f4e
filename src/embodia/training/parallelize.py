"""Recomputation, compilation and sharding, applied to a policy from outside."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from embodia.policies import Unit
from embodia.training.memory import Recompute


def shard(units: Sequence[Unit], mesh: DeviceMesh, dtype: torch.dtype) -> None:
    for unit in units:
        _shard(unit, mesh, dtype)


def _shard(unit: Unit, mesh: DeviceMesh, dtype: torch.dtype) -> None:
    exact = unit.exact_parameters()
    precision = MixedPrecisionPolicy(
        param_dtype=dtype,
        reduce_dtype=dtype,
        cast_forward_inputs=False,  # positions and timesteps must stay in fp32
        param_dtype_override_fn=lambda parameter: torch.float32 if parameter in exact else None,
    )
    # Weights are freed after their forward pass, but for those that backward needs straight away.
    for block in unit.blocks:
        needed_next = unit.trains and block is unit.blocks[-1]
        fully_shard(block, mesh=mesh, mp_policy=precision, reshard_after_forward=not needed_next)
    fully_shard(unit.root, mesh=mesh, mp_policy=precision, reshard_after_forward=not unit.trains)


def accelerate(blocks: Sequence[nn.Module], recompute: Sequence[Recompute], compiled: bool) -> None:
    """Wraps `forward` and not the module, so tensors keep their names and FSDP2's hooks stay outside."""
    for block, level in zip(blocks, recompute, strict=True):
        forward = block.forward
        if level != "none":
            options: dict[str, Any] = {"context_fn": _keeping_products} if level == "cheap" else {}
            forward = partial(_recomputed, forward, options)
        block.forward = torch.compile(forward, fullgraph=True) if compiled else forward


def _recomputed(forward: Any, options: dict[str, Any], *inputs: Any) -> Any:
    return checkpoint(forward, *inputs, use_reentrant=False, preserve_rng_state=False, **options)


def _keeping_products() -> Any:
    return create_selective_checkpoint_contexts(_keep_if_costly)


def _keep_if_costly(_: Any, operation: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    name = str(operation)
    costly = any(word in name for word in ("aten.mm", "aten.addmm", "scaled_dot_product", "varlen_attn"))
    return CheckpointPolicy.MUST_SAVE if costly else CheckpointPolicy.MUST_RECOMPUTE
