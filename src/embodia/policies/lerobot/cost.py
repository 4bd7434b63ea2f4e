"""What training a LeRobot policy costs, from one pass of a blank sample that skips the costly operations."""

from collections import Counter
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry

from embodia.errors import InputError
from embodia.policies.lerobot import library, sharding
from embodia.policies.lerobot.transform import Transform, batch_of
from embodia.policies.workload import SampleCost, UnitShapes, Workload

_CPU = torch.device("cpu")
_TASK = "pick up the red block and put it in the bowl on the left"


def estimate(
    config: Any, transform: Transform, preprocessor: Any, dtype: torch.dtype, sources: int
) -> Workload:
    config.dtype = config.dtype and torch.float32  # as it trains; converting would fill its weights' memory
    with library.Undrawn():
        model = library.create(config)
    unit, sample = sharding.unit_of(model), transform.on_device(transform.blank(_TASK), _CPU)
    sharding.set_training(model, True)
    versions = {name: buffer._version for name, buffer in model.named_buffers()}
    fix = "Check policy.config against the data's cameras, state and actions."
    with library.blamed(f"LeRobot's {config.type} cannot train on this robot", fix):
        batch = batch_of([sample], preprocessor, _CPU)
        with _Kept(model, list(unit.blocks)) as kept, _Hollow() as hollow:
            unit.root(lambda: model(batch))
    if changed := [name for name, buffer in model.named_buffers() if buffer._version != versions.get(name)]:
        raise InputError(
            f"LeRobot's {config.type} changes {changed[0]} without a gradient, which a checkpoint would not "
            "hold. Train it with lerobot-train."
        )

    size = (4 + dtype.itemsize) / 2  # under autocast, about half of what is kept stays in fp32
    by_block = [round(kept.values[block] * size) for block in unit.blocks]
    cost = SampleCost(
        flops=hollow.flops,
        other_flops=0,
        loaded=sum(frames.nbytes for frames in sample.pictures.values()),
        encoding=0,
        encoded_together=1,
        outside_blocks=round(kept.values[None] * size),
        shared=0,
        kept=round(fmean(by_block)),
        products=round(fmean(by_block)),
        inputs=round(kept.inputs * size / len(by_block)),
        scratch=max(by_block),
    )
    shapes = UnitShapes.of(unit)
    whole, rest = shapes.whole.count(), shapes.rest.count()
    # The plan counts weights and gradients in `dtype`. Here they are gathered in fp32, and autocast's
    # copies are kept for backward.
    extra = 4 * whole.all + 2 * rest.trained if dtype.itemsize < 4 else 0
    buffers = sum(buffer.nbytes for buffer in model.buffers())
    return Workload(shapes, None, whole.all, (cost,) * sources, resident=buffers + extra)


class _Hollow(TorchDispatchMode):
    """Counts products and convolutions, with their backward passes, and gives zeros for them."""

    flops = 0.0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.overloadpacket not in flop_registry:
            return func(*args, **kwargs)
        shapes = func(*tree_map_only(Tensor, lambda tensor: tensor.to("meta"), args), **kwargs)
        gradients = sum(isinstance(one, Tensor) and one.ndim > 1 and one.requires_grad for one in args)
        once = flop_registry[func.overloadpacket](*args, **kwargs, out_val=shapes)
        self.flops += once * (1 + min(gradients, 2))
        return tree_map_only(Tensor, lambda tensor: torch.zeros_like(tensor, device=_CPU), shapes)


class _Kept(torch.autograd.graph.saved_tensors_hooks):
    """Counts the values that each block keeps for backward, and keeps none. None stands for no block."""

    def __init__(self, model: nn.Module, blocks: list[nn.Module]) -> None:
        super().__init__(self._count, lambda nothing: nothing)
        self.values: Counter[nn.Module | None] = Counter()
        self.inputs = 0
        self._block: nn.Module | None = None
        self._seen = {StorageWeakRef(parameter.untyped_storage()) for parameter in model.parameters()}
        for block in blocks:
            block.register_forward_pre_hook(self._enter)
            block.register_forward_hook(lambda *_: setattr(self, "_block", None))

    def __enter__(self) -> Any:
        super().__enter__()
        return self

    def _enter(self, block: nn.Module, inputs: Any) -> None:
        self._block = block
        self.inputs += sum(one.numel() for one in tree_leaves(inputs) if isinstance(one, Tensor))

    def _count(self, tensor: Tensor) -> None:
        if (storage := StorageWeakRef(tensor.untyped_storage())) not in self._seen:
            self._seen.add(storage)
            self.values[self._block] += tensor.untyped_storage().nbytes() // tensor.itemsize
