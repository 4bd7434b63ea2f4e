"""This module decides which parts of a model train, and describes them as a unit to shard."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from transformers.distributed.expert_parallel import apply_expert_parallelism
from transformers.distributed.parallel_utils import replace_layer_number_by_wildcard

from embodia.errors import InputError
from embodia.policies import Unit
from embodia.policies.gathering import Caller
from embodia.policies.vlm import lora
from embodia.policies.vlm.config import VlmConfig

_DISPATCHED = "ep_dispatch_experts"  # transformers' plans mark each module of experts so


class Parts:
    """This class prepares a model on the meta device for training, and names its parts.

    Tensors that train are in fp32. A frozen vision encoder lies outside the unit and stays whole on each
    rank, so that a rank which has a picture's features need not run it along with the others.
    """

    def __init__(self, model: Any, settings: VlmConfig, dtype: torch.dtype) -> None:
        self._model = model
        self._dtype = dtype
        decoder = model.get_decoder()
        lists = [module for module in decoder.modules() if isinstance(module, nn.ModuleList)]
        largest = max(lists, key=size)
        self.blocks: list[nn.Module] = list(largest)
        if (settings.layers or 0) > len(self.blocks):
            raise InputError(f"policy.layers is {settings.layers}, and the model has {len(self.blocks)}.")
        self.language = nn.ModuleList([decoder, model.get_output_embeddings()])
        self.vision = nn.ModuleList(_outside(model, set(self.language)))
        self._expert_plan = _expert_plan(model)
        self.experts: list[Any] = [
            model.get_submodule(name) for name, style in self._expert_plan.items() if style == _DISPATCHED
        ]
        self._choose_trained(settings)
        root = Caller(model if settings.train_vision else self.language)
        self.unit = Unit(
            root, self.blocks, trains=True, spread_experts=self._spread if self.experts else None
        )

    def _choose_trained(self, settings: VlmConfig) -> None:
        trained = self.blocks[-(settings.layers or len(self.blocks)) :]
        if not (settings.layers or settings.lora_rank):
            trained = [self.language]
        if settings.train_vision:
            trained.append(self.vision)
        self._model.requires_grad_(False)
        for module in trained:
            if settings.lora_rank:
                lora.add(module, settings.lora_rank)
            else:
                module.requires_grad_(True)
        for parameter in self._model.parameters():
            parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad else self._dtype)

    def _spread(self, mesh: DeviceMesh, this_rank: DeviceMesh) -> list[nn.Parameter]:
        """Leave each rank of `mesh` its share of the experts, to which transformers sends the tokens."""
        for experts in self.experts:
            experts.forward = partial(_call_in, self._dtype, experts, experts.forward)
        apply_expert_parallelism(self._model, mesh, this_rank, self._expert_plan, "all_to_all")
        return [parameter for experts in self.experts for parameter in experts.parameters()]


def size(module: nn.Module) -> int:
    """Count a module's parameters."""
    return sum(parameter.numel() for parameter in module.parameters())


def _outside(module: nn.Module, parts: set[nn.Module]) -> list[nn.Module]:
    """Return the largest submodules that hold none of `parts`."""
    if module in parts:
        return []
    if parts.isdisjoint(module.modules()):
        return [module]
    return [found for child in module.children() for found in _outside(child, parts)]


def _expert_plan(model: Any) -> dict[str, str]:
    """Return the model's own plan for expert parallelism, by the full names of its modules and tensors."""
    names = [name for name, _ in (*model.named_parameters(), *model.named_modules())]
    styles = {name: model.ep_plan.get(replace_layer_number_by_wildcard(name)) for name in names}
    return {name: style for name, style in styles.items() if style}


def _call_in(dtype: torch.dtype, module: nn.Module, forward: Callable[..., Any], *inputs: Any) -> Any:
    """Run a module's `forward` with its weights in `dtype`, as FSDP2 does for the modules that it shards."""
    caller = Caller(module)
    weights = {name: weight.to(dtype) for name, weight in caller.named_parameters()}
    return torch.func.functional_call(caller, weights, (partial(forward, *inputs),))
