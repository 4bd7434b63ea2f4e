"""This module applies sharding, recomputation and compilation to a policy, from outside its code."""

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
from embodia.platform.tensors import local
from embodia.policies import Unit
from embodia.training.distributed.collectives import HierarchicalAllGather, HierarchicalReduceScatter
from embodia.training.distributed.groups import Groups
from embodia.training.layout import Layout, Recompute

# An operation whose name contains one of these is not recomputed at the level "cheap".
_COSTLY_OPERATIONS = ("aten.mm", "aten.addmm", "scaled_dot_product", "varlen_attn")


class Sharding:
    """This class shards units with FSDP2, and tells their collectives how far a step has got.

    Gradients are summed over ranks, and not averaged.
    """

    def __init__(
        self,
        units: Sequence[Unit],
        layout: Layout,
        groups: Groups,
        device: torch.device,
        dtype: torch.dtype,
        reduce_dtype: torch.dtype,
    ) -> None:
        self._keeps_weights = layout.weights == "rank"
        self._rng = torch.Generator(device)
        self._trained_modules: list[FSDPModule] = []
        self._gathers: list[HierarchicalAllGather] = []
        self._reductions: list[HierarchicalReduceScatter] = []
        self._replicas = groups.replicas
        self._experts: list[nn.Module] = []  # the modules that hold trained experts which are spread
        for unit in units:
            mesh = DeviceMesh.from_group(groups.shard if unit.trains else groups.frozen_shard, device.type)
            spread: set[nn.Parameter] = set()
            if unit.spread_experts and groups.alone:
                spread.update(unit.spread_experts(mesh, DeviceMesh.from_group(groups.alone, device.type)))
                self._experts += [
                    module
                    for module in unit.root.modules()
                    if any(one in spread and one.requires_grad for one in module.parameters(recurse=False))
                ]
            modules = _shard(unit, mesh, layout, dtype, reduce_dtype, spread)
            if unit.trains:
                self._trained_modules += modules
        for module in self._trained_modules:
            self._set_collectives(module, layout, groups)

    def _set_collectives(self, module: FSDPModule, layout: Layout, groups: Groups) -> None:
        module.set_gradient_divide_factor(1)
        module.set_force_sum_reduction_for_comms(True)
        torch_compat.reduce_unused_parameters(module)
        if layout.weights == "node":
            gather = HierarchicalAllGather(groups)
            module.set_custom_all_gather(gather)
            self._gathers.append(gather)
        if layout.gradients != "nobody" or layout.compressed or groups.replicas:
            reduction = HierarchicalReduceScatter(layout, groups, self._rng)
            module.set_custom_reduce_scatter(reduction)
            self._reductions.append(reduction)

    def before_step(self, step: int) -> None:
        """Seed the rounding of compressed gradients, differently for each step and rank."""
        self._rng.manual_seed(step * dist.get_world_size() + dist.get_rank())

    def before_micro_batch(self, last: bool) -> None:
        """Say whether the step's last micro-batch comes next, after which nothing is retained."""
        for reduction in self._reductions:
            reduction.last_micro_batch = last
        if self._keeps_weights:
            for module in self._trained_modules:
                module.set_reshard_after_backward(last, recurse=False)

    def after_micro_batches(self) -> None:
        """Sum the gradients of spread experts over HSDP's replicas. Each has its own replica's already."""
        if not self._replicas:
            return
        for module in self._experts:
            for parameter in module.parameters(recurse=False):
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                dist.all_reduce(local(parameter.grad), group=self._replicas)

    def after_step(self) -> None:
        """Drop the gathered weights that nodes have retained, as the optimizer has changed them."""
        for gather in self._gathers:
            gather.invalidate()

    def drop_gathered_weights(self) -> None:
        """Drop all gathered copies of the trained weights, which a pass without backward leaves behind."""
        for module in self._trained_modules:
            module.reshard()
        self.after_step()


def _shard(
    unit: Unit,
    mesh: DeviceMesh,
    layout: Layout,
    dtype: torch.dtype,
    reduce_dtype: torch.dtype,
    spread: set[nn.Parameter],
) -> list[FSDPModule]:
    """Shard a unit in place, except for its `spread` experts, and return the modules that FSDP2 manages."""
    parameters = set(unit.root.parameters())
    unsharded = set(spread)
    if unit.trains and layout.whole_frozen:
        unsharded |= {parameter for parameter in parameters if not parameter.requires_grad}
    shard = partial(fully_shard, mesh=mesh, ignored_params=unsharded)

    # Some parameters compute in fp32. If FSDP2 cannot mix dtypes, their modules are sharded on their own.
    fp32_parameters = unit.exact_parameters() - unsharded
    fp32_modules = []
    if fp32_parameters == parameters:
        dtype = torch.float32
        fp32_parameters = set()
    elif fp32_parameters and not torch_compat.shards_mixed_dtypes():
        fp32_modules = list(unit.in_full_precision)
        fp32_parameters = set()
    for module in fp32_modules:
        # It stays gathered, because ranks may call it a different number of times in a micro-batch.
        precision = torch_compat.mixed_precision(torch.float32, reduce_dtype)
        shard(module, mp_policy=precision, reshard_after_forward=False)

    # Gathered weights are freed after their forward pass, but for those that backward needs straight away.
    needed_first = (*list(unit.blocks)[-1:], unit.root)
    precision = torch_compat.mixed_precision(dtype, reduce_dtype, in_fp32=fp32_parameters)
    for module in (*unit.blocks, unit.root):
        stays_gathered = unit.trains and (layout.weights == "rank" or module in needed_first)
        shard(module, mp_policy=precision, reshard_after_forward=not stays_gathered)
    modules = cast(list[FSDPModule], [unit.root, *unit.blocks])
    for earlier, following in pairwise(modules):  # backward prefetches by itself
        earlier.set_modules_to_forward_prefetch([following])
    return modules + cast(list[FSDPModule], fp32_modules)


def recompute_and_compile(
    blocks: Sequence[nn.Module], recompute: Sequence[Recompute], compiled: bool
) -> None:
    """Give each block its level of activation checkpointing, and compile it if asked.

    This wraps `forward` and not the module, so tensors keep their names and FSDP2's hooks stay outside.
    """
    for block, level in zip(blocks, recompute, strict=True):
        forward = block.forward
        if level != "none":
            options: dict[str, Any] = {"context_fn": _selective_contexts} if level == "cheap" else {}
            forward = partial(_checkpointed, forward, options)
        if compiled:
            forward = torch.compile(forward, **torch_compat.compile_options(fullgraph=True))
        block.forward = forward


def _checkpointed(forward: Any, options: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(forward, *args, use_reentrant=False, **options, **kwargs)


def _selective_contexts() -> Any:
    return create_selective_checkpoint_contexts(_save_if_costly)


def _save_if_costly(_: Any, operation: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    name = str(operation)
    is_costly = any(costly in name for costly in _COSTLY_OPERATIONS)
    return CheckpointPolicy.MUST_SAVE if is_costly else CheckpointPolicy.MUST_RECOMPUTE
