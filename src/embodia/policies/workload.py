"""This module defines how a policy reports the memory and the operations that training it will cost.

A workload follows from the policy's sizes and needs no weights, so a job can be planned before it starts.
"""

from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Self

from embodia.arithmetic import ceil_div
from embodia.policies.unit import Unit

if TYPE_CHECKING:
    from torch import nn

TRAINING_PER_FORWARD_FLOPS = 3  # the backward pass costs two forward passes


class Count(NamedTuple):
    """A count gives the number of values in parameters that are gathered together, and how many train."""

    all: int  # the values in all parameters
    trained: int  # the values in those that train


@dataclass(frozen=True)
class Shapes:
    """These shapes give each parameter's number of rows, the values in one row, and whether it trains."""

    tensors: tuple[tuple[int, int, bool], ...]  # one entry for each parameter

    @classmethod
    def of(cls, parameters: Iterable[nn.Parameter]) -> Self:
        """Describe the parameters, which may be on the meta device."""
        return cls(tuple((len(p), p.numel() // len(p), p.requires_grad) for p in parameters))

    def count(self, shards: int = 1) -> Count:
        """Count the values, including the padding that takes each tensor to a multiple of `shards` rows."""
        total = trained = 0
        for rows, width, trains in self.tensors:
            size = ceil_div(rows, shards) * shards * width
            total += size
            if trains:
                trained += size
        return Count(total, trained)


@dataclass(frozen=True, eq=False)  # it is a cache's key, so it must be quick to hash
class UnitShapes:
    """These shapes describe a `Unit`: each of its blocks, and the parameters that are in no block."""

    blocks: tuple[Shapes, ...]  # in the order of the unit's blocks
    rest: Shapes  # the parameters outside them

    @classmethod
    def of(cls, unit: Unit, without: Container[nn.Parameter] = ()) -> Self:
        """Describe a unit, which may be on the meta device, `without` some of its blocks' tensors."""
        in_blocks = {parameter for block in unit.blocks for parameter in block.parameters()}
        rest = Shapes.of(parameter for parameter in unit.root.parameters() if parameter not in in_blocks)
        blocks = (Shapes.of(one for one in block.parameters() if one not in without) for block in unit.blocks)
        return cls(tuple(blocks), rest)

    @property
    def whole(self) -> Shapes:
        """The shapes of all the unit's parameters."""
        return Shapes(tuple(tensor for part in (*self.blocks, self.rest) for tensor in part.tensors))


@dataclass(frozen=True)
class SampleCost:
    """This cost holds the estimates for one sample of one data set. Sizes are in bytes."""

    flops: float  # in the blocks, forward and backward
    other_flops: float  # in the frozen parts
    loaded: int  # what the sample holds from `encode` until its load of micro-batches is done
    encoding: int  # what `encode` needs for a moment
    encoded_together: int  # at most so many samples need `encoding` at once
    outside_blocks: int  # what it holds during its micro-batch, besides the blocks' activations
    shared: int  # what one block gathers from the ranks that split its sequence
    # These are the activations that one block keeps for the backward pass:
    kept: int  # if nothing is recomputed
    products: int  # if only the results of matrix products and attention are kept
    inputs: int  # if the whole block is recomputed
    scratch: int  # what the block's backward pass adds for a moment
    # These describe the way from the videos to a sample:
    recorded_pixels: int = 0  # in one frame of all the cameras that the policy uses
    caches_pictures: bool = False  # whether each frame is decoded once in a run, and resized on the host
    cached_flops: float = 0  # in the frozen parts whose output is cached, so that later epochs decode nothing
    cached_bytes: int = 0  # on disk
    routed: int = 0  # what one block sends to its experts, if it has any


@dataclass(frozen=True)
class ExpertCost:
    """This cost describes the experts in a unit's blocks, for ranks that each keep a share of them."""

    count: int  # in one block
    shapes: Shapes  # of all blocks' experts, with a row for each expert
    others: UnitShapes  # the unit without them


@dataclass(frozen=True)
class Workload:
    """A workload is all that the estimates of memory, speed and layout need to know about a policy."""

    trained: UnitShapes  # the unit that holds the parameters that train
    frozen: UnitShapes | None  # a unit that runs once for each load of micro-batches
    total_parameters: int  # of the whole model, trained or not
    samples: tuple[SampleCost, ...]  # one for each data set
    resident: int = 0  # bytes of caches, and of modules that are not sharded
    splits_sequences: bool = False  # whether the policy supports sequence parallelism
    may_keep_frozen_whole: bool = False  # whether the trained unit's frozen weights also work unsharded
    experts: ExpertCost | None = None  # if the trained unit can spread them


@dataclass(frozen=True)
class DecisionCost:
    """This cost holds the estimates for one decision of a policy that learns by reinforcement."""

    sample: SampleCost  # of computing its mean again, with gradients
    acting_flops: float  # of making it
    stored: int  # bytes on the host, from the rollout until the update ends
    steps: int  # the actions that are executed of it
    feature_size: int  # the width of a critic's input


@dataclass(frozen=True, kw_only=True)
class ReinforceWorkload(Workload):
    """This workload's samples are decisions, each with a demonstration if those are the anchor."""

    decision: DecisionCost
    critic_parameters: int
    keeps_starting_weights: bool  # of the trained tensors, as an anchor
