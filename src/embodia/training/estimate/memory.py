"""An estimate of one rank's peak memory, and how little must be recomputed to stay under a limit."""

from bisect import bisect_left
from dataclasses import replace
from functools import cache
from itertools import accumulate

from embodia.policies.workload import Count, UnitShapes, Workload
from embodia.training.layout import Layout, Recompute
from embodia.training.recipe import Recipe

USABLE = 0.9  # of a device's memory; the rest is for its allocator, its kernels and the collectives
MASTER_BYTES = 4


@cache
def counts(unit: UnitShapes, shards: int) -> tuple[Count, Count, Count]:
    """Of the whole unit, its largest block, and what lies outside the blocks."""
    block = max(shapes.count(shards) for shapes in set(unit.blocks))
    return unit.whole.count(shards), block, unit.rest.count(shards)


def sharded_counts(work: Workload, layout: Layout) -> list[Count]:
    """Return the trained unit's `counts` without the frozen weights that every rank keeps whole."""
    found = counts(work.trained, layout.shard)
    return [Count(one.trained, one.trained) if layout.whole_frozen else one for one in found]


def peak(recipe: Recipe, work: Workload, layout: Layout) -> dict[str, int]:
    """Bytes by part, at the fullest moment of a step."""
    size, shard = recipe.compute_bytes, layout.shard
    whole, block, rest = sharded_counts(work, layout)
    exact = counts(work.trained, 1)[0]
    unsharded = (exact.all - exact.trained) * layout.whole_frozen
    sample = max(work.samples, key=lambda sample: sample.kept)
    load = layout.local_batch(layout.readers - 1).load_size
    masters = whole.trained * MASTER_BYTES / shard
    always = {
        "weights": masters + (unsharded + (whole.all - whole.trained) / shard) * size,
        "optimizer": masters * (2 + recipe.optimizer.ema),
        "frozen model": work.resident,
        "gradients": 0,
        "gathered weights": 0,
        "activations": 0,
        "inputs": load * sample.loaded,
    }
    holders = {"nobody": float("inf"), "node": layout.neighbours, "rank": 1}
    held_weights = whole.all * size / holders[layout.weights]
    held_sums = whole.trained * MASTER_BYTES / holders[layout.gradients]
    moments: list[dict[str, float]] = []

    # Encoding. From a step's second load on, the earlier passes have left their gradients and weights.
    later = len(layout.local_batch(0).loads) > 1
    left = {"gradients": (masters + held_sums) * later, "gathered weights": held_weights * later}
    encoding = max(one.encoding * min(one.encoded_together, load) for one in work.samples)
    moments.append(left | {"inputs": encoding})
    if work.frozen:
        frozen, its_block, its_rest = counts(work.frozen, layout.frozen_shard)
        always["frozen model"] += frozen.all * size / layout.frozen_shard
        in_flight = _gathering(its_block.all, its_rest.all, layout.frozen_shard) * size
        moments.append(left | {"gathered weights": left["gathered weights"] + in_flight})

    # Backward, block by block: activations are freed while gradients come in.
    tokens = layout.micro_batch / layout.sequence
    keeps = {"none": sample.kept, "cheap": sample.products, "all": sample.inputs}
    at_work = tokens * (sample.kept + sample.scratch) + layout.micro_batch * sample.outside_blocks
    if layout.weights == "rank":
        gathered = held_weights
    else:
        gathered = held_weights + (rest.all + block.all * (1 + (shard > 1))) * size
    # Splitting a collective at the node's edge takes one more copy of a block.
    gathered += block.all * size * (layout.weights == "node")
    staged = (layout.gradients != "nobody" or layout.compressed) * block.trained * recipe.gradient_bytes
    staged += layout.compressed * 3 * MASTER_BYTES * block.trained // layout.neighbours
    levels, last = layout.recompute, len(layout.recompute) - 1
    earlier = list(accumulate((tokens * keeps[level] for level in levels), initial=0.0))
    # Between these blocks, memory only rises or only falls.
    for number in {0, max(last - 1, 0), last, *(n for n in range(1, last) if levels[n] != levels[n - 1])}:
        done = (last - number) * block.trained / whole.trained
        reducing = (block.trained * (1 + (done > 0)) + rest.trained) * recipe.gradient_bytes + staged
        moments.append(
            {
                "gradients": (masters + held_sums) * (1 if layout.accumulation > 1 else done) + reducing,
                "gathered weights": gathered,
                "activations": earlier[number] + at_work,
            }
        )
    fullest = max(moments, key=lambda parts: sum(parts.values()))
    return {part: round(held + fullest.get(part, 0)) for part, held in always.items()}


def peak_bytes(recipe: Recipe, work: Workload, layout: Layout) -> int:
    return sum(peak(recipe, work, layout).values())


def fits(recipe: Recipe, work: Workload, layout: Layout) -> bool:
    return peak_bytes(recipe, work, layout) <= layout.cluster.memory


def _gathering(block: int, rest: int, shards: int) -> int:
    """A gather fills a buffer, which is then copied into the parameters while the next one is fetched."""
    return rest + (max(rest + block, 3 * block) if shards > 1 else block)


def with_least_recomputation(recipe: Recipe, work: Workload, layout: Layout) -> Layout:
    """Cheap operations go first, then whole blocks. If nothing fits, all that helps is recomputed."""
    blocks = len(work.trained.blocks)
    if recipe.recompute != "auto":
        return replace(layout, recompute=(recipe.recompute,) * blocks)
    helpful = blocks - 1  # backward starts at the last block, so recomputing it saves nothing

    def after(moves: int) -> Layout:
        whole = max(moves - helpful, 0)
        levels: list[Recompute] = ["none"] * blocks
        for number in range(min(moves, helpful)):
            levels[number] = "all" if number < whole else "cheap"
        return replace(layout, recompute=tuple(levels))

    return after(bisect_left(range(2 * helpful), True, key=lambda moves: fits(recipe, work, after(moves))))
