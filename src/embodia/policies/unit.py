"""This module defines the unit in which a model is sharded."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class Unit:
    """A unit is a module that FSDP2 shards on its own, one of its `blocks` at a time.

    Its parameters are gathered only while `root` is being called. The modules in `in_full_precision` compute
    in fp32, whatever the run's precision.
    """

    root: nn.Module
    blocks: Sequence[nn.Module]
    trains: bool
    in_full_precision: Sequence[nn.Module] = ()

    def exact_parameters(self) -> set[nn.Parameter]:
        """Return the parameters that stay in fp32."""
        return {parameter for module in self.in_full_precision for parameter in module.parameters()}
