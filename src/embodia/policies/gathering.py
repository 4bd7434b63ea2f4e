"""This module lets any code that uses a sharded model run while its weights are gathered."""

from collections.abc import Callable
from typing import Any

from torch import nn


class Caller(nn.Module):
    """This wrapper lets any method of a model run inside a `forward`, around which FSDP2 gathers weights."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, call: Callable[[], Any]) -> Any:
        """Call a function that uses the model."""
        return call()
