"""This module adds trained matrices of low rank to frozen linear layers (LoRA, Hu et al. 2021)."""

import zlib

import torch
import torch.nn.functional as F
from torch import Tensor, nn

DOWN = "lora_A"
UP = "lora_B"

_SCALE = 2  # alpha is twice the rank


def add(module: nn.Module, rank: int) -> None:
    """Give each plain linear layer in `module` its two factors, on the meta device."""
    for layer in module.modules():
        if type(layer) is nn.Linear:  # a subclass, such as a router, may return something else
            layer.register_parameter(DOWN, nn.Parameter(torch.empty(rank, layer.in_features, device="meta")))
            layer.register_parameter(UP, nn.Parameter(torch.empty(layer.out_features, rank, device="meta")))
            layer.register_forward_hook(_add_update)


def _add_update(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return output + F.linear(_SCALE * F.linear(inputs[0], getattr(layer, DOWN)), getattr(layer, UP))


def is_factor(name: str) -> bool:
    """Tell whether a tensor's name is that of a LoRA factor."""
    return name.endswith((DOWN, UP))


def weight_of(name: str) -> str:
    """Return the name of the weight that a factor updates. Any other tensor's name stays as it is."""
    return f"{name.rpartition('.')[0]}.weight" if is_factor(name) else name


def initial_value(name: str, shape: torch.Size, seed: int) -> Tensor:
    """Return a factor's first value, which is the same on all ranks. The update starts at zero."""
    if name.endswith(UP):
        return torch.zeros(shape)
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    bound = shape[1] ** -0.5
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)


def update(down: Tensor, up: Tensor) -> Tensor:
    """Return what a pair of factors adds to a weight, in fp32."""
    return _SCALE * up.float() @ down.float()
