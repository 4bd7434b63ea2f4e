"""Estimates of a step's operations, traffic and time."""

import math
from dataclasses import dataclass, replace
from statistics import fmean

from embodia.platform import gpu_models
from embodia.policies.workload import SampleCost, Workload
from embodia.training.estimate.memory import counts, sharded_counts
from embodia.training.layout import Layout
from embodia.training.recipe import Recipe

_INSIDE_BYTES_PER_SECOND = 20e9  # PCIe, for each GPU
_SECONDS_PER_HOP = 1e-5
_SECONDS_PER_DECODED_PIXEL = 12e-9  # H.264 on one busy server core; resizing it takes about as long again
_COMPRESSED_BYTES = 1 + 4 / 256  # for each value, with its share of a scale


@dataclass(frozen=True)
class Hardware:
    tflops: float = gpu_models.H100.tflops  # a GPU's peak in bf16
    mfu: float = 0.4
    bandwidth: float = 400  # Gbit/s, of a node
    cores: int = 8  # for each GPU


@dataclass(frozen=True)
class Traffic:
    between_nodes: float  # bytes that each node receives
    inside: float  # bytes that each GPU receives from its node


def flops(work: Workload, layout: Layout) -> float:
    """Of a step on all ranks, without recomputation."""
    return layout.batch * fmean(sample.flops + sample.other_flops for sample in work.samples)


def traffic(recipe: Recipe, work: Workload, layout: Layout) -> Traffic:
    """For collectives that bring each byte into a node once, as NCCL's rings do."""
    size, passes, per_node = recipe.compute_bytes, layout.accumulation, layout.cluster.per_node
    whole, block, rest = sharded_counts(work, layout)
    nodes, neighbours = layout.shard // layout.neighbours, layout.neighbours
    again = whole.all - block.all - rest.all  # the last block and the rest are still there for backward
    gathered = size * (whole.all if layout.weights == "rank" else passes * (whole.all + again))
    reduced = whole.trained * (1 if layout.gradients == "rank" else passes)
    inside = _foreign(neighbours) * (gathered + recipe.gradient_bytes * reduced)

    between = _foreign(nodes) * (size * whole.all if layout.weights == "node" else gathered)
    reduced = whole.trained if layout.gradients == "node" else reduced
    copies_in_node = per_node // neighbours
    replicated = 2 * _foreign(layout.replicas / copies_in_node) / nodes
    value_bytes = _COMPRESSED_BYTES if layout.compressed else recipe.gradient_bytes
    between += reduced * value_bytes * (_foreign(nodes) + replicated)

    if work.frozen:
        frozen = size * counts(work.frozen, layout.frozen_shard)[0].all * len(layout.local_batch(0).loads)
        together = math.gcd(layout.frozen_shard, per_node)
        between += frozen * _foreign(layout.frozen_shard / together)
        inside += frozen * _foreign(together)
    exchanges = sum(2 + (level != "none") for level in layout.recompute)
    shared = exchanges * fmean(sample.shared for sample in work.samples) * layout.batch / layout.readers
    together = math.gcd(layout.sequence, per_node)
    return Traffic(
        between + shared * _foreign(layout.sequence / together), inside + shared * _foreign(together)
    )


def _foreign(holders: float) -> float:
    """The share of a sharded tensor that one of its holders lacks."""
    return 1 - 1 / max(holders, 1)


def _crossing_seconds(moved: Traffic, hardware: Hardware) -> float:
    return moved.between_nodes * 8 / (hardware.bandwidth * 1e9)


def _seconds(recipe: Recipe, work: Workload, layout: Layout, hardware: Hardware) -> tuple[float, float]:
    """Of computation with the waits that it cannot avoid, and of communication."""
    moved, blocks = traffic(recipe, work, layout), len(work.trained.blocks)
    rounds = blocks * (1 if layout.weights != "nobody" else 2 * layout.accumulation)
    hops = (rounds + blocks) * (layout.shard // layout.neighbours - 1) + 2 * blocks * (layout.replicas - 1)
    crossing = _crossing_seconds(moved, hardware)
    computing = flops(work, layout) / layout.cluster.ranks / (hardware.tflops * 1e12 * hardware.mfu)
    # What crosses once has only the first pass's forward, or the last's backward, to hide behind.
    each_way, one_pass = crossing / 2, computing / layout.accumulation
    for holder, cover in ((layout.weights, one_pass / 3), (layout.gradients, 2 * one_pass / 3)):
        computing += max(each_way - cover, 0) * (holder != "nobody")
    return computing, crossing + moved.inside / _INSIDE_BYTES_PER_SECOND + hops * _SECONDS_PER_HOP


def seconds(recipe: Recipe, work: Workload, layout: Layout, hardware: Hardware) -> float:
    """Of a step. Communication hides behind computation, but for the first block's."""
    computing, talking = _seconds(recipe, work, layout, hardware)
    return max(computing, talking) + min(computing, talking) / len(work.trained.blocks)


def in_first_pass(work: Workload) -> Workload:
    """Return the workload while the caches are still empty."""
    samples = (replace(one, other_flops=one.other_flops + one.cached_flops) for one in work.samples)
    return replace(work, samples=tuple(samples))


def decoding_seconds(
    recipe: Recipe, work: Workload, layout: Layout, hardware: Hardware, first_pass: bool
) -> float:
    """Estimate how long the loaders need for a step's videos. They work while the GPUs do."""
    window, span = recipe.policy.window, layout.span

    def frames(sample: SampleCost) -> float:
        if not first_pass and (sample.caches_pictures or sample.cached_flops):
            return 0
        # A pass has about as many windows as frames, so with the cache each costs a frame and its resizing.
        return 2 if sample.caches_pictures else (window.past + window.future + span) / span

    pixels = fmean(frames(sample) * sample.recorded_pixels for sample in work.samples)
    threads = max(hardware.cores - 1, 1)
    threads = threads if recipe.loader_threads == "auto" else min(threads, recipe.loader_threads)
    return _SECONDS_PER_DECODED_PIXEL * pixels * layout.batch / layout.readers / threads


def cost(recipe: Recipe, work: Workload, layout: Layout) -> float:
    """What layouts are ranked by. It uses nominal hardware, so that `plan` and `train` always agree."""
    computing, talking = _seconds(recipe, work, layout, Hardware())
    repeated = fmean({"none": 0, "cheap": 0.03, "all": 1 / 3}[level] for level in layout.recompute)
    launching = 1e-3 * len(layout.recompute) * layout.accumulation
    # Hidden traffic takes some of the GPU. That between nodes counts in full: the network is shared with
    # other jobs, and its slowest link sets the pace for all.
    crossing = _crossing_seconds(traffic(recipe, work, layout), Hardware())
    return max(computing * (1 + repeated), talking) + 0.1 * talking + crossing + launching
