"""What training a policy will cost, as far as that follows from its sizes. It needs no weights."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Self

from embodia.policies.unit import Unit

if TYPE_CHECKING:
    from torch import nn


class Count(NamedTuple):
    """Of parameters that are gathered together."""

    all: int
    trained: int


@dataclass(frozen=True)
class Shapes:
    """Each parameter's rows, its values in a row, and whether it trains."""

    tensors: tuple[tuple[int, int, bool], ...]

    @classmethod
    def of(cls, parameters: Iterable[nn.Parameter]) -> Self:
        return cls(tuple((len(p), p.numel() // len(p), p.requires_grad) for p in parameters))

    def count(self, shards: int = 1) -> Count:
        """Sharding pads every tensor to a multiple of `shards` rows."""
        sizes = [(-(-rows // shards) * shards * width, trains) for rows, width, trains in self.tensors]
        return Count(sum(size for size, _ in sizes), sum(size for size, trains in sizes if trains))


@dataclass(frozen=True, eq=False)  # a cache's key, so it must be quick to hash
class UnitShapes:
    blocks: tuple[Shapes, ...]
    rest: Shapes

    @classmethod
    def of(cls, unit: Unit) -> Self:
        in_blocks = {parameter for block in unit.blocks for parameter in block.parameters()}
        rest = Shapes.of(p for p in unit.root.parameters() if p not in in_blocks)
        return cls(tuple(Shapes.of(block.parameters()) for block in unit.blocks), rest)

    @property
    def whole(self) -> Shapes:
        return Shapes(tuple(tensor for part in (*self.blocks, self.rest) for tensor in part.tensors))


@dataclass(frozen=True)
class SampleCost:
    """Estimates for one sample of one data set. Sizes are in bytes."""

    flops: float  # of the blocks, forward and backward
    other_flops: float  # of the frozen parts
    loaded: int  # what it holds from `encode` until its load is done
    encoding: int  # what `encode` needs for a moment
    encoded_together: int  # at most so many samples need that at once
    outside_blocks: int  # what its pass holds beside the blocks' activations
    shared: int  # what one block gathers from the ranks that split its sequence
    # What one block keeps for backward:
    kept: int  # if nothing is recomputed
    products: int  # if only matrix products and attention are kept
    inputs: int  # if the whole block is recomputed
    scratch: int  # and what its backward pass adds for a moment
    # What it takes to get from the videos to a sample:
    recorded_pixels: int = 0  # in one frame of all the cameras that it uses
    caches_pictures: bool = False  # whether each frame is decoded once in a run, and resized on the host
    cached_flops: float = 0  # of the frozen parts whose output is cached, so that later passes decode nothing
    cached_bytes: int = 0  # on disk


@dataclass(frozen=True)
class Workload:
    trained: UnitShapes
    frozen: UnitShapes | None  # a unit that runs once for each load
    total_parameters: int
    samples: tuple[SampleCost, ...]  # by data set
    resident: int = 0  # bytes of caches and of modules that are not sharded
    splits_sequences: bool = False
    may_keep_frozen_whole: bool = False  # whether the trained unit's frozen weights also work unsharded
