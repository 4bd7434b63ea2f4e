"""This module defines the unit in which a model is sharded."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn
    from torch.distributed.device_mesh import DeviceMesh


@dataclass(frozen=True)
class Unit:
    """A unit is a module that FSDP2 shards on its own, one of its `blocks` at a time.

    Its parameters are gathered only while `root` is being called. The modules in `in_full_precision` compute
    in fp32, whatever the run's precision.

    A mixture of experts gives `spread_experts`, which takes a mesh of ranks and a mesh of this rank alone. It
    leaves each rank its share of the experts, and returns their parameters, which are then never gathered.
    """

    root: nn.Module  # the module that is called
    blocks: Sequence[nn.Module]  # its submodules that are gathered one at a time
    trains: bool  # whether any of its parameters get gradients
    in_full_precision: Sequence[nn.Module] = ()  # its submodules that compute in fp32
    # Only a mixture of experts has this.
    spread_experts: Callable[[DeviceMesh, DeviceMesh], Sequence[nn.Parameter]] | None = None

    def exact_parameters(self) -> set[nn.Parameter]:
        """Return the parameters that stay in fp32."""
        return {parameter for module in self.in_full_precision for parameter in module.parameters()}
