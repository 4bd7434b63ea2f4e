"""Sharding, recomputation and compilation, applied to a policy from outside."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from embodia.platform import torch_compat
from embodia.policies import Unit
from embodia.training.distributed.collectives import Gather, Reduce
from embodia.training.distributed.groups import Groups
from embodia.training.layout import Layout, Recompute


class Sharding:
    """Shards the units with FSDP2, and tells it where in a step it is. Gradients are summed over ranks."""

    def __init__(
        self,
        units: Sequence[Unit],
        layout: Layout,
        groups: Groups,
        device: torch.device,
        dtype: torch.dtype,
        reduce_dtype: torch.dtype,
    ) -> None:
        self._keeps_weights, self._rng = layout.weights == "rank", torch.Generator(device)
        self._modules: list[FSDPModule] = []
        self._gathers: list[Gather] = []
        self._reductions: list[Reduce] = []
        for unit in units:
            mesh = DeviceMesh.from_group(groups.shard if unit.trains else groups.frozen_shard, device.type)
            modules = _shard(unit, mesh, layout, dtype, reduce_dtype)
            self._modules += modules if unit.trains else []
        for module in self._modules:
            module.set_gradient_divide_factor(1)
            module.set_force_sum_reduction_for_comms(True)
            torch_compat.reduce_unused_parameters(module)
            if layout.weights == "node":
                self._gathers.append(Gather(groups))
                module.set_custom_all_gather(self._gathers[-1])
            if layout.gradients != "nobody" or layout.compressed or groups.replicas:
                self._reductions.append(Reduce(layout, groups, self._rng))
                module.set_custom_reduce_scatter(self._reductions[-1])

    def before_step(self, step: int) -> None:
        self._rng.manual_seed(step * dist.get_world_size() + dist.get_rank())

    def before_micro_batch(self, last: bool) -> None:
        for reduction in self._reductions:
            reduction.last_micro_batch = last
        for module in self._modules if self._keeps_weights else ():
            module.set_reshard_after_backward(last, recurse=False)

    def after_step(self) -> None:
        for gather in self._gathers:
            gather.held = None


def _shard(
    unit: Unit, mesh: DeviceMesh, layout: Layout, dtype: torch.dtype, reduce_dtype: torch.dtype
) -> list[FSDPModule]:
    parameters = set(unit.root.parameters())
    whole = {p for p in parameters if not p.requires_grad} if unit.trains and layout.whole_frozen else set()
    shard = partial(fully_shard, mesh=mesh, ignored_params=whole)

    exact, apart = unit.exact_parameters() - whole, []
    if exact == parameters:
        dtype, exact = torch.float32, set()
    elif exact and not torch_compat.shards_mixed_dtypes():
        apart, exact = list(unit.in_full_precision), set()
    for module in apart:
        # It stays gathered, because ranks may call it a different number of times in a pass.
        precision = torch_compat.mixed_precision(torch.float32, reduce_dtype)
        shard(module, mp_policy=precision, reshard_after_forward=False)

    # Weights are freed after their forward pass, but for those that backward needs straight away.
    precision = torch_compat.mixed_precision(dtype, reduce_dtype, in_fp32=exact)
    for module in (*unit.blocks, unit.root):
        kept = unit.trains and (layout.weights == "rank" or module in (*list(unit.blocks)[-1:], unit.root))
        shard(module, mp_policy=precision, reshard_after_forward=not kept)
    modules = cast(list[FSDPModule], [unit.root, *unit.blocks])
    for earlier, following in pairwise(modules):  # backward prefetches by itself
        earlier.set_modules_to_forward_prefetch([following])
    return modules + cast(list[FSDPModule], apart)


def accelerate(blocks: Sequence[nn.Module], recompute: Sequence[Recompute], compiled: bool) -> None:
    """Wraps `forward` and not the module, so tensors keep their names and FSDP2's hooks stay outside."""
    for block, level in zip(blocks, recompute, strict=True):
        forward = block.forward
        if level != "none":
            options: dict[str, Any] = {"context_fn": _keeping_products} if level == "cheap" else {}
            forward = partial(_recomputed, forward, options)
        if compiled:
            forward = torch.compile(forward, **torch_compat.compile_options(fullgraph=True))
        block.forward = forward


def _recomputed(forward: Any, options: dict[str, Any], /, *inputs: Any, **named: Any) -> Any:
    return checkpoint(forward, *inputs, use_reentrant=False, **options, **named)


def _keeping_products() -> Any:
    return create_selective_checkpoint_contexts(_keep_if_costly)


def _keep_if_costly(_: Any, operation: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    name = str(operation)
    costly = any(word in name for word in ("aten.mm", "aten.addmm", "scaled_dot_product", "varlen_attn"))
    return CheckpointPolicy.MUST_SAVE if costly else CheckpointPolicy.MUST_RECOMPUTE
