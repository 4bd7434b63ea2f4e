"""This module reads values from the inside of a model, without changing the model's code."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn


@contextmanager
def inputs_of(module: nn.Module) -> Iterator[list[Tensor]]:
    """Yield a list that collects the first argument of each call of `module`, without gradients."""
    inputs: list[Tensor] = []
    with module.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0].detach())):
        yield inputs
