"""Chooses the fastest layout that fits, by estimate. What a recipe fixes stays as it is."""

import math
from collections.abc import Iterator
from itertools import product

from embodia.errors import InputError
from embodia.policies.workload import Workload
from embodia.training.estimate import memory, speed
from embodia.training.estimate.memory import fits, peak_bytes
from embodia.training.layout import Cluster, Holder, Layout
from embodia.training.recipe import Recipe

_MOST_NODES = 128


def usable(recipe: Recipe, device_bytes: float) -> float:
    return recipe.memory_gib * 2**30 if recipe.memory_gib else memory.USABLE * device_bytes


def check(recipe: Recipe, work: Workload, ranks: int) -> None:
    """Refuses keys that do not go with this many ranks."""
    if recipe.sequence_parallel > 1 and not work.splits_sequences:
        raise InputError(
            f"A {recipe.policy.type} policy has no sequence to split. Remove `sequence_parallel`."
        )
    for key, value in (("shard", recipe.shard), ("sequence_parallel", recipe.sequence_parallel)):
        if value != "auto" and ranks % value:
            raise InputError(
                f"The recipe's `{key}` is {value}, which does not divide the {ranks} workers. Change either."
            )
    if ranks // recipe.sequence_parallel > recipe.batch:
        raise InputError(
            f"A batch of {recipe.batch} is too small for {ranks} workers. Raise `batch` or use fewer workers."
        )


def choose(recipe: Recipe, work: Workload, cluster: Cluster) -> Layout:
    """If none fits, the one that comes nearest."""
    layouts = [memory.with_least_recomputation(recipe, work, one) for one in _layouts(recipe, work, cluster)]
    if fitting := [layout for layout in layouts if fits(recipe, work, layout)]:
        # Gathering frozen weights at every pass takes longer than LoRA's work on them.
        return min(
            fitting, key=lambda layout: (_gathers_frozen(work, layout), speed.cost(recipe, work, layout))
        )
    return min(layouts, key=lambda layout: peak_bytes(recipe, work, layout))


def choose_fitting(recipe: Recipe, work: Workload, cluster: Cluster, advice: str = "") -> Layout:
    """Return what `choose` does, or refuse the job if that does not fit. The refusal begins with `advice`."""
    layout = choose(recipe, work, cluster)
    if not fits(recipe, work, layout):
        raise InputError(f"{advice}{refusal(recipe, work, layout)}")
    return layout


def _gathers_frozen(work: Workload, layout: Layout) -> int:
    """Count the frozen halves that a layout shards, although they could stay whole."""
    if not work.may_keep_frozen_whole:
        return 0
    return (not layout.whole_frozen) + (work.frozen is not None and layout.frozen_shard > 1)


def _layouts(recipe: Recipe, work: Workload, cluster: Cluster) -> Iterator[Layout]:
    """The leanest comes first. After a node is lost, a key that no longer divides the ranks gives way."""
    ranks, per_node = cluster.ranks, cluster.per_node
    sequence = math.gcd(recipe.sequence_parallel, ranks)
    shards = [n for n in range(ranks, 0, -per_node) if ranks % n == 0 and n >= min(ranks, 2)]
    if recipe.shard != "auto" and ranks % recipe.shard == 0:
        shards = [recipe.shard]
    readers = ranks // sequence
    most = -(-recipe.batch // readers)
    sizes = (
        [1, *(-(-most // passes) for passes in range(most, 0, -1))] if recipe.micro_batch == "auto" else []
    )
    accumulations = dict.fromkeys(
        min(-(-most // size), recipe.batch // readers) for size in sizes or [int(recipe.micro_batch)]
    )
    for shard, accumulation in product(shards, accumulations):
        holders: list[Holder] = ["nobody"]
        holders += ["node"] if cluster.nodes > 1 and per_node > 1 else []
        holders += ["rank"] if ranks > 1 else []
        for (whole_frozen, frozen_shard), weights, gradients in product(
            _frozen_placements(work, cluster),
            [holder for holder in holders if holder != "node" or shard > per_node],
            holders if accumulation > 1 else holders[:1],
        ):
            yield Layout(
                cluster,
                recipe.batch,
                accumulation,
                shard,
                frozen_shard,
                sequence,
                weights,
                gradients,
                compressed=recipe.compress_gradients and cluster.nodes > 1,
                span=recipe.data.windows_per_span,
                whole_frozen=whole_frozen,
            )


def _frozen_placements(work: Workload, cluster: Cluster) -> list[tuple[bool, int]]:
    """List the pairs of a layout's `whole_frozen` and `frozen_shard`, the leanest first."""
    shards = [cluster.ranks, cluster.per_node] if work.frozen else [cluster.ranks]
    if not work.may_keep_frozen_whole:
        return [(False, shard) for shard in dict.fromkeys(shards)]
    sharded = [(False, shard) for shard in shards if cluster.ranks > 1]
    whole = [(True, shard) for shard in shards + [1] * bool(work.frozen)]
    return list(dict.fromkeys(sharded + whole))


def smallest(recipe: Recipe, work: Workload, per_node: int, usable: float) -> Cluster | None:
    """Part of a node if that is enough, and otherwise whole nodes."""
    parts = [2**power for power in range(per_node.bit_length()) if 2**power < per_node]
    for ranks in (*parts, *range(per_node, per_node * _MOST_NODES + 1, per_node)):
        try:
            check(recipe, work, ranks)
        except InputError:
            continue
        cluster = Cluster(ranks, min(ranks, per_node), usable)
        leanest = next(_layouts(recipe, work, cluster))
        if fits(recipe, work, memory.with_least_recomputation(recipe, work, leanest)):
            return cluster
    return None


def refusal(recipe: Recipe, work: Workload, layout: Layout) -> InputError:
    cluster, needed = layout.cluster, peak_bytes(recipe, work, layout)
    enough = smallest(recipe, work, cluster.per_node, cluster.memory)
    fix = "No number of such GPUs is enough: shrink the canvas or the chunk, or set `sequence_parallel`"
    if enough:
        fix = f"The smallest cluster that fits is --nodes {enough.nodes} --gpus-per-node {enough.per_node}"
    if (recipe.micro_batch, recipe.shard, recipe.recompute) != ("auto",) * 3:
        fix += "; or set `micro_batch`, `shard` and `recompute` to auto"
    return InputError(
        f"This job does not fit: by estimate, each of {cluster.ranks} GPUs needs {needed / 2**30:.3g} GiB "
        f"and may use {cluster.memory / 2**30:.3g} (the key `memory_gib`). {fix}."
    )
