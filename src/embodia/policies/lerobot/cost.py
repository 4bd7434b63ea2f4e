"""This module estimates what training a LeRobot policy costs.

It traces one forward pass of a blank sample, in which the costly operations are counted and not computed.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.flop_counter import flop_registry

from embodia.errors import InputError
from embodia.platform.torch_compat import TorchDispatchMode, tree_leaves, tree_map_only
from embodia.policies import Unit
from embodia.policies.lerobot import flow, library, sharding
from embodia.policies.lerobot.transform import Transform, batch_of
from embodia.policies.workload import DecisionCost, SampleCost, UnitShapes, Workload

_CPU = torch.device("cpu")
_TYPICAL_TASK = "pick up the red block and put it in the bowl on the left"
_FP32_BYTES = 4
_HALF_BYTES = 2


def estimate(config: Any, transform: Transform, preprocessor: Any, dtype: torch.dtype) -> Workload:
    """Return the workload of training on one data set. Raise `InputError` for a policy that cannot train.

    This may change `config`.
    """
    model = _untrained(config)
    unit = sharding.unit_of(model)
    sample_cost, _ = _trace(model, unit, transform, preprocessor, dtype, forward=model)
    shapes = UnitShapes.of(unit)
    parameters = shapes.whole.count().all
    resident = sum(buffer.nbytes for buffer in model.buffers())
    if dtype.itemsize < _FP32_BYTES:
        # The plan counts weights and gradients in `dtype`. Here they are gathered in fp32, and autocast's
        # copies are kept for backward.
        resident += _FP32_BYTES * parameters + _HALF_BYTES * shapes.rest.count().trained
    return Workload(
        trained=shapes, frozen=None, total_parameters=parameters, samples=(sample_cost,), resident=resident
    )


def estimate_decision(
    config: Any, transform: Transform, preprocessor: Any, dtype: torch.dtype
) -> DecisionCost:
    """Return the cost of a flow policy's decision, whose whole sampler the learner differentiates."""
    model = _untrained(config)
    sampler = partial(flow.sample_with_gradients, model)
    sample_cost, acting_flops = _trace(
        model, sharding.unit_of(model), transform, preprocessor, dtype, sampler
    )
    return DecisionCost(
        sample=sample_cost,
        acting_flops=acting_flops,
        stored=sample_cost.loaded // _FP32_BYTES,  # its pictures, at one byte a value
        steps=config.n_action_steps,
        feature_size=flow.action_head(model).in_features,
    )


def _untrained(config: Any) -> Any:
    """Build a model whose weights take no memory."""
    if config.dtype:
        config.dtype = torch.float32  # as it trains; converting would fill its weights' memory
    with library.SkipInitialisation():
        return library.create(config)


def _trace(
    model: Any,
    unit: Unit,
    transform: Transform,
    preprocessor: Any,
    dtype: torch.dtype,
    forward: Callable[[dict[str, Any]], Any],
) -> tuple[SampleCost, float]:
    """Return the cost of differentiating `forward` on one sample, and the FLOPs of `forward` alone."""
    policy_type = model.config.type
    sample = transform.on_device(transform.blank(_TYPICAL_TASK), _CPU)
    sharding.set_training(model, True)
    buffer_versions = {name: buffer._version for name, buffer in model.named_buffers()}
    fix = "Check policy.config against the data's cameras, state and actions."
    with library.as_input_error(f"LeRobot's {policy_type} cannot train on this robot", fix):
        batch = batch_of([sample], preprocessor, _CPU)
        with _ActivationCounter(model, list(unit.blocks)) as activations, _FlopCounter() as counter:
            unit.root(lambda: forward(batch))
    _refuse_changed_buffers(model, buffer_versions, policy_type)

    itemsize = (_FP32_BYTES + dtype.itemsize) / 2  # under autocast, about half of what is kept stays in fp32
    bytes_by_block = [round(activations.kept[block] * itemsize) for block in unit.blocks]
    cost = SampleCost(
        flops=counter.flops,
        other_flops=0,
        loaded=sum(frames.nbytes for frames in sample.pictures.values()),
        encoding=0,
        encoded_together=1,
        outside_blocks=round(activations.kept[None] * itemsize),
        shared=0,
        kept=round(fmean(bytes_by_block)),
        products=round(fmean(bytes_by_block)),
        inputs=round(activations.block_inputs * itemsize / len(bytes_by_block)),
        scratch=max(bytes_by_block),
    )
    return cost, counter.forward_flops


def _refuse_changed_buffers(model: nn.Module, versions_before: dict[str, int], policy_type: str) -> None:
    for name, buffer in model.named_buffers():
        if buffer._version != versions_before.get(name):
            raise InputError(
                f"LeRobot's {policy_type} changes {name} without a gradient, which a checkpoint would not "
                "hold. Train it with lerobot-train."
            )


class _FlopCounter(TorchDispatchMode):
    """This mode counts products and convolutions, with their backward passes, and returns zeros for them."""

    flops = 0.0
    forward_flops = 0.0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.overloadpacket not in flop_registry:
            return func(*args, **kwargs)
        on_meta = func(*tree_map_only(Tensor, lambda tensor: tensor.to("meta"), args), **kwargs)
        forward_flops = flop_registry[func.overloadpacket](*args, **kwargs, out_val=on_meta)
        # Each of the two factors' gradients costs as much as the forward pass. A bias's costs nothing.
        factors = [arg for arg in args if isinstance(arg, Tensor) and arg.ndim > 1 and arg.requires_grad]
        self.forward_flops += forward_flops
        self.flops += forward_flops * (1 + min(len(factors), 2))
        return tree_map_only(Tensor, lambda tensor: torch.zeros_like(tensor, device=_CPU), on_meta)


class _ActivationCounter(torch.autograd.graph.saved_tensors_hooks):
    """These hooks count the values that autograd would keep for the backward pass, and keep none."""

    def __init__(self, model: nn.Module, blocks: list[nn.Module]) -> None:
        super().__init__(self._count, lambda nothing: nothing)
        self.kept: Counter[nn.Module | None] = Counter()  # by block; None stands for the rest of the model
        self.block_inputs = 0  # the values in all blocks' inputs
        self._block: nn.Module | None = None
        # Each storage counts once, and parameters are not activations.
        self._seen = {StorageWeakRef(parameter.untyped_storage()) for parameter in model.parameters()}
        for block in blocks:
            block.register_forward_pre_hook(self._enter_block)
            block.register_forward_hook(self._leave_block)

    def __enter__(self) -> Any:
        super().__enter__()
        return self

    def _enter_block(self, block: nn.Module, inputs: Any) -> None:
        self._block = block
        self.block_inputs += sum(leaf.numel() for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor))

    def _leave_block(self, *_: Any) -> None:
        self._block = None

    def _count(self, tensor: Tensor) -> None:
        storage = StorageWeakRef(tensor.untyped_storage())
        if storage not in self._seen:
            self._seen.add(storage)
            self.kept[self._block] += tensor.untyped_storage().nbytes() // tensor.itemsize
