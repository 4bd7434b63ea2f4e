"""This module estimates a rank's peak memory, and how much must be recomputed to stay under a limit."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate
from typing import NamedTuple

from embodia.policies.workload import Count, ReinforceWorkload, SampleCost, UnitShapes, Workload
from embodia.training.layout import Layout, Recompute, RetentionScope
from embodia.training.recipe import Recipe

GIB = 2**30
USABLE_SHARE = 0.9  # of a device's memory; the rest is for its allocator, its kernels and the collectives
MASTER_BYTES = 4  # for each value of the master weights, their gradients and the optimizer's state
ADAM_MOMENTS = 2

_CRITIC_COPIES = 2 + ADAM_MOMENTS  # its weights, their gradients and the optimizer's state
_COMPRESSION_COPIES = 3  # fp32 tensors that exist at once while a block's gradients are quantised

type _Parts = dict[str, float]  # bytes, under the names that `peak` gives them


class UnitCounts(NamedTuple):
    """These are the numbers of parameters in a unit, with the padding that sharding adds."""

    whole: Count
    block: Count  # the largest one
    rest: Count  # all that lies outside the blocks


@cache
def counts(unit: UnitShapes, shards: int) -> UnitCounts:
    """Count a unit's parameters when it is cut into `shards`."""
    largest_block = max(shapes.count(shards) for shapes in set(unit.blocks))
    return UnitCounts(unit.whole.count(shards), largest_block, unit.rest.count(shards))


def gathered_unit(work: Workload, layout: Layout) -> UnitShapes:
    """Return the trained unit without any experts that the layout spreads."""
    return work.experts.others if work.experts and layout.spreads_experts else work.trained


def local_experts(work: Workload, layout: Layout) -> Count:
    """Count the parameters in one rank's share of the experts, if the layout spreads them."""
    if not (work.experts and layout.spreads_experts):
        return Count(0, 0)
    return Count(*(count // layout.shard for count in work.experts.shapes.count()))


def sharded_counts(work: Workload, layout: Layout) -> UnitCounts:
    """Return the trained unit's `counts` without spread experts, and frozen weights that ranks keep whole."""
    unit = counts(gathered_unit(work, layout), layout.shard)
    if not layout.whole_frozen:
        return unit
    return UnitCounts(*(Count(all=count.trained, trained=count.trained) for count in unit))


def peak(recipe: Recipe, work: Workload, layout: Layout) -> dict[str, int]:
    """Return a rank's bytes by what they are for, at the fullest moment of a step."""
    step = _StepMemory(recipe, work, layout)
    moments = [*step.while_encoding(), *step.during_backward()]
    fullest = max(moments, key=lambda parts: sum(parts.values()))
    return {part: round(size + fullest.get(part, 0)) for part, size in step.throughout().items()}


def peak_bytes(recipe: Recipe, work: Workload, layout: Layout) -> int:
    """Return a rank's bytes at the fullest moment of a step."""
    return sum(peak(recipe, work, layout).values())


def fits(recipe: Recipe, work: Workload, layout: Layout) -> bool:
    """Tell whether a rank's peak stays within what the layout's cluster allows it."""
    return peak_bytes(recipe, work, layout) <= layout.cluster.memory


class _StepMemory:
    """This class models one rank's memory in a step: what it always holds, and what each moment adds."""

    def __init__(self, recipe: Recipe, work: Workload, layout: Layout) -> None:
        self._recipe = recipe
        self._work = work
        self._layout = layout
        self._unit = sharded_counts(work, layout)
        self._sample = max(work.samples, key=lambda sample: sample.kept)
        # The last rank gets the largest share of an uneven batch.
        self._load_size = layout.local_batch(layout.data_parallel - 1).load_size

        whole = self._unit.whole
        self._experts = local_experts(work, layout)
        self._master_weights = (whole.trained / layout.shard + self._experts.trained) * MASTER_BYTES
        self._retained_weights = self._share(whole.all * recipe.compute_bytes, layout.weights)
        retained_gradients = self._share(whole.trained * MASTER_BYTES, layout.gradients)
        # This rank's shard of the gradients is as large as its master weights.
        self._gradients = self._master_weights + retained_gradients

    def _share(self, size: int, scope: RetentionScope) -> float:
        """Return this rank's share of `size` bytes that `scope` retains."""
        if scope == "nobody":
            return 0.0
        return size / (self._layout.shards_per_node if scope == "node" else 1)

    def throughout(self) -> _Parts:
        """Return what the rank holds at every moment. It names every part, in the order of the report."""
        work = self._work
        layout = self._layout
        value_bytes = self._recipe.compute_bytes
        whole = self._unit.whole
        frozen_weights = (whole.all - whole.trained) / layout.shard  # of the trained unit
        frozen_weights += self._experts.all - self._experts.trained
        if layout.whole_frozen:
            unpadded = counts(gathered_unit(work, layout), 1).whole
            frozen_weights += unpadded.all - unpadded.trained
        frozen_model: float = work.resident
        if work.frozen:
            frozen_parameters = counts(work.frozen, layout.frozen_shard).whole.all
            frozen_model += frozen_parameters * value_bytes / layout.frozen_shard
        optimizer_copies = ADAM_MOMENTS + 1 if self._recipe.optimizer.ema else ADAM_MOMENTS
        return {
            "weights": self._master_weights + frozen_weights * value_bytes,
            "optimizer": self._master_weights * optimizer_copies,
            "frozen model": frozen_model,
            "gradients": 0,
            "gathered weights": 0,
            "activations": 0,
            "inputs": self._load_size * self._sample.loaded,
            **self._critic_and_anchor(),
        }

    def _critic_and_anchor(self) -> _Parts:
        """Return what reinforcement learning adds. A critic is so small that it counts as unsharded."""
        work = self._work
        parts: _Parts = {}
        if isinstance(work, ReinforceWorkload):
            if work.critic_parameters:
                parts["critic"] = work.critic_parameters * MASTER_BYTES * _CRITIC_COPIES
            if work.keeps_starting_weights:
                parts["anchor"] = self._master_weights
        return parts

    def while_encoding(self) -> Iterator[_Parts]:
        """Yield what is added while a load's inputs are encoded, and while the frozen unit runs on it."""
        work = self._work
        layout = self._layout
        carried: _Parts = {"gradients": 0, "gathered weights": 0}
        if len(layout.local_batch(0).loads) > 1:
            # From a step's second load on, earlier micro-batches have left their gradients and weights.
            carried = {"gradients": self._gradients, "gathered weights": self._retained_weights}
        scratch = max(cost.encoding * min(cost.encoded_together, self._load_size) for cost in work.samples)
        yield carried | {"inputs": scratch}
        if work.frozen:
            frozen = counts(work.frozen, layout.frozen_shard)
            in_flight = _values_in_flight(frozen, layout.frozen_shard) * self._recipe.compute_bytes
            yield carried | {"gathered weights": carried["gathered weights"] + in_flight}

    def during_backward(self) -> Iterator[_Parts]:
        """Yield what is added at the blocks where backward may peak, as gradients replace activations."""
        layout = self._layout
        sample = self._sample
        samples = layout.micro_batch / layout.sequence  # a rank holds only its part of each one's tokens
        saved = (samples * _saved_bytes(sample, level) for level in layout.recompute)
        saved_before = list(accumulate(saved, initial=0.0))
        working = samples * (sample.kept + sample.scratch) + layout.micro_batch * sample.outside_blocks
        gathered = self._gathered_in_backward() + self._cast_experts()
        last = len(layout.recompute) - 1
        for block in _turning_points(layout.recompute):
            yield {
                "gradients": self._gradients_in_backward(finished_blocks=last - block),
                "gathered weights": gathered,
                "activations": saved_before[block] + working,
            }

    def _cast_experts(self) -> float:
        """Return the copies of trained experts in the run's precision, which are kept unless recomputed."""
        if self._recipe.compute_bytes == MASTER_BYTES:
            return 0
        levels = self._layout.recompute
        share = min((levels.count("none") + 1) / len(levels), 1)
        return self._experts.trained * self._recipe.compute_bytes * share

    def _gathered_in_backward(self) -> float:
        layout = self._layout
        if layout.weights == "rank":
            return self._retained_weights
        _, block, rest = self._unit
        value_bytes = self._recipe.compute_bytes
        blocks = 2 if layout.shard > 1 else 1  # the next one is prefetched
        gathered = self._retained_weights + (rest.all + block.all * blocks) * value_bytes
        if layout.weights == "node":
            gathered += block.all * value_bytes  # an all-gather in two stages takes one more copy
        return gathered

    def _gradients_in_backward(self, finished_blocks: int) -> float:
        layout = self._layout
        whole, block, rest = self._unit
        value_bytes = self._recipe.gradient_bytes
        finished_share = min(finished_blocks * block.trained / whole.trained, 1)  # some may be frozen
        blocks = 2 if finished_share > 0 else 1  # the block before is still being reduced
        unreduced = (block.trained * blocks + rest.trained) * value_bytes
        if layout.gradients != "nobody" or layout.compressed:
            unreduced += block.trained * value_bytes  # a reduce-scatter in two stages takes one more copy
        if layout.compressed:
            unreduced += _COMPRESSION_COPIES * MASTER_BYTES * block.trained // layout.shards_per_node
        # After a step's first micro-batch, all the reduced gradients exist.
        reduced_share = 1 if layout.accumulation > 1 else finished_share
        return self._gradients * reduced_share + unreduced


def _saved_bytes(sample: SampleCost, level: Recompute) -> int:
    """Return what one block saves of one sample for backward."""
    return {"none": sample.kept, "cheap": sample.products, "all": sample.inputs}[level]


def _turning_points(levels: Sequence[Recompute]) -> set[int]:
    """Return the blocks between which memory only rises or only falls during backward."""
    last = len(levels) - 1
    changes = (block for block in range(1, last) if levels[block] != levels[block - 1])
    return {0, max(last - 1, 0), last, *changes}


def _values_in_flight(unit: UnitCounts, shards: int) -> int:
    """Count the gathered values that a unit holds at most during its forward pass.

    A gather fills a buffer, which is then copied into the parameters while the next one is fetched.
    """
    block = unit.block.all
    rest = unit.rest.all
    if shards == 1:
        return rest + block
    return rest + max(rest + block, 3 * block)


def with_least_recomputation(recipe: Recipe, work: Workload, layout: Layout) -> Layout:
    """Return the layout with the recipe's recomputation, or by default with the least that makes it fit.

    Blocks are raised to "cheap" one by one, and then to "all". If nothing fits, all that helps is recomputed.
    """
    blocks = len(work.trained.blocks)
    if recipe.recompute != "auto":
        return replace(layout, recompute=(recipe.recompute,) * blocks)
    helpful = blocks - 1  # backward starts at the last block, so recomputing it saves nothing

    def raised(times: int) -> Layout:
        fully_recomputed = max(times - helpful, 0)
        levels: list[Recompute] = ["none"] * blocks
        for block in range(min(times, helpful)):
            levels[block] = "all" if block < fully_recomputed else "cheap"
        return replace(layout, recompute=tuple(levels))

    fewest = bisect_left(range(2 * helpful), True, key=lambda times: fits(recipe, work, raised(times)))
    return raised(fewest)
