"""This module chooses the fastest layout that fits, by estimate. What a recipe fixes stays as it is."""

import math
from collections.abc import Iterator
from itertools import product

from embodia.arithmetic import ceil_div
from embodia.errors import InputError
from embodia.policies.workload import Workload
from embodia.training.estimate import memory, speed
from embodia.training.estimate.memory import GIB, fits, peak_bytes
from embodia.training.layout import Cluster, Layout, RetentionScope
from embodia.training.recipe import Recipe

_MOST_NODES = 128


def usable_bytes(recipe: Recipe, device_bytes: float) -> float:
    """Return the bytes that a rank may plan for, on a device that has `device_bytes` free."""
    return recipe.memory_gib * GIB if recipe.memory_gib else memory.USABLE_SHARE * device_bytes


def check(recipe: Recipe, work: Workload, ranks: int) -> None:
    """Refuse a recipe whose keys do not go with this many ranks."""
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
    """Return the fastest layout that fits the cluster's memory, or the leanest if none does."""
    candidates = [
        memory.with_least_recomputation(recipe, work, layout) for layout in _candidates(recipe, work, cluster)
    ]
    fitting = [layout for layout in candidates if fits(recipe, work, layout)]
    if not fitting:
        return min(candidates, key=lambda layout: peak_bytes(recipe, work, layout))
    # Gathering frozen weights for every micro-batch takes longer than LoRA's work on them.
    return min(fitting, key=lambda layout: (_needless_shards(work, layout), speed.cost(recipe, work, layout)))


def choose_fitting(recipe: Recipe, work: Workload, cluster: Cluster, advice: str = "") -> Layout:
    """Return what `choose` does, or refuse the job if that does not fit. The refusal begins with `advice`."""
    layout = choose(recipe, work, cluster)
    if not fits(recipe, work, layout):
        raise InputError(f"{advice}{refusal(recipe, work, layout)}")
    return layout


def _needless_shards(work: Workload, layout: Layout) -> int:
    """Count the units whose frozen weights a layout shards, although they could stay whole."""
    if not work.may_keep_frozen_whole:
        return 0
    count = 0
    if not layout.whole_frozen:
        count += 1
    if work.frozen is not None and layout.frozen_shard > 1:
        count += 1
    return count


def _candidates(recipe: Recipe, work: Workload, cluster: Cluster) -> Iterator[Layout]:
    """Yield the layouts that the recipe allows, the leanest first, with no recomputation chosen yet.

    After a node is lost, a key that no longer divides the ranks gives way.
    """
    sequence = math.gcd(recipe.sequence_parallel, cluster.ranks)
    accumulations = _accumulations(recipe, data_parallel=cluster.ranks // sequence)
    scopes = _retention_scopes(cluster)
    frozen_placements = _frozen_placements(work, cluster)
    for shard, accumulation in product(_shard_sizes(recipe, cluster), accumulations):
        # A replica that lies inside one node has its weights there already.
        weight_scopes = [scope for scope in scopes if scope != "node" or shard > cluster.per_node]
        # A single micro-batch leaves no sum of gradients to retain.
        gradient_scopes: list[RetentionScope] = scopes if accumulation > 1 else ["nobody"]
        for placement, weights, gradients in product(frozen_placements, weight_scopes, gradient_scopes):
            whole_frozen, frozen_shard = placement
            yield Layout(
                cluster=cluster,
                batch=recipe.batch,
                accumulation=accumulation,
                shard=shard,
                frozen_shard=frozen_shard,
                sequence=sequence,
                weights=weights,
                gradients=gradients,
                compressed=recipe.compress_gradients and cluster.nodes > 1,
                span=recipe.data.windows_per_span,
                whole_frozen=whole_frozen,
                spreads_experts=_spreads_experts(recipe, work, shard),
            )


def _spreads_experts(recipe: Recipe, work: Workload, shard: int) -> bool:
    """Tell whether a replica's ranks split the experts, for which each must get as many as the others."""
    return (
        recipe.expert_parallel and work.experts is not None and shard > 1 and work.experts.count % shard == 0
    )


def _shard_sizes(recipe: Recipe, cluster: Cluster) -> list[int]:
    """List the numbers of ranks that may share a replica, the largest first. By default, whole nodes do."""
    ranks = cluster.ranks
    if recipe.shard != "auto" and ranks % recipe.shard == 0:
        return [recipe.shard]
    whole_nodes = range(ranks, 0, -cluster.per_node)
    return [size for size in whole_nodes if ranks % size == 0 and size >= min(ranks, 2)]


def _accumulations(recipe: Recipe, data_parallel: int) -> list[int]:
    """List the numbers of micro-batches into which a local batch may be split, the largest first."""
    largest_local_batch = ceil_div(recipe.batch, data_parallel)
    smallest_local_batch = recipe.batch // data_parallel
    if recipe.micro_batch == "auto":
        sizes = [ceil_div(largest_local_batch, count) for count in range(largest_local_batch, 0, -1)]
    else:
        sizes = [recipe.micro_batch]
    # No rank may be left with an empty micro-batch.
    counts = (min(ceil_div(largest_local_batch, size), smallest_local_batch) for size in sizes)
    return list(dict.fromkeys(counts))


def _retention_scopes(cluster: Cluster) -> list[RetentionScope]:
    """List the scopes that differ from each other on this cluster, the leanest first."""
    scopes: list[RetentionScope] = ["nobody"]
    if cluster.nodes > 1 and cluster.per_node > 1:
        scopes.append("node")
    if cluster.ranks > 1:
        scopes.append("rank")
    return scopes


def _frozen_placements(work: Workload, cluster: Cluster) -> list[tuple[bool, int]]:
    """List the pairs of a layout's `whole_frozen` and `frozen_shard`, the leanest first."""
    shards = [cluster.ranks, cluster.per_node] if work.frozen else [cluster.ranks]
    placements = []
    if cluster.ranks > 1 or not work.may_keep_frozen_whole:
        placements += [(False, shard) for shard in shards]
    if work.may_keep_frozen_whole:
        placements += [(True, shard) for shard in shards]
        if work.frozen:
            placements.append((True, 1))
    return list(dict.fromkeys(placements))


def smallest_cluster(recipe: Recipe, work: Workload, per_node: int, usable: float) -> Cluster | None:
    """Return the smallest cluster that the job fits, with `usable` bytes for each rank, or None.

    It is part of a node if that is enough, and otherwise whole nodes.
    """
    parts_of_a_node = [2**power for power in range(per_node.bit_length()) if 2**power < per_node]
    whole_nodes = range(per_node, per_node * _MOST_NODES + 1, per_node)
    for ranks in (*parts_of_a_node, *whole_nodes):
        try:
            check(recipe, work, ranks)
        except InputError:
            continue
        cluster = Cluster(ranks, min(ranks, per_node), usable)
        leanest = next(_candidates(recipe, work, cluster))
        if fits(recipe, work, memory.with_least_recomputation(recipe, work, leanest)):
            return cluster
    return None


def refusal(recipe: Recipe, work: Workload, layout: Layout) -> InputError:
    """Return the error for a layout that does not fit, which says what would."""
    cluster = layout.cluster
    needed = peak_bytes(recipe, work, layout)
    enough = smallest_cluster(recipe, work, cluster.per_node, cluster.memory)
    if enough:
        fix = f"The smallest cluster that fits is --nodes {enough.nodes} --gpus-per-node {enough.per_node}"
    else:
        fix = "No number of such GPUs is enough: shrink the canvas or the chunk, or set `sequence_parallel`"
    gpus = "the GPU" if cluster.ranks == 1 else f"each of {cluster.ranks} GPUs"
    return InputError(
        f"This job does not fit: by estimate, {gpus} needs {needed / GIB:.3g} GiB "
        f"and may use {cluster.memory / GIB:.3g} (the key `memory_gib`). {fix}{advice_to_use_auto(recipe)}."
    )


def advice_to_use_auto(recipe: Recipe) -> str:
    """Return a last clause for a message about memory. It is empty unless the recipe fixes the layout."""
    if all(value == "auto" for value in (recipe.micro_batch, recipe.shard, recipe.recompute)):
        return ""
    return "; or set `micro_batch`, `shard` and `recompute` to auto"
