"""This module estimates the operations, the traffic and the time of one optimizer step."""

import math
from dataclasses import dataclass, replace
from statistics import fmean

from embodia.platform import gpu_models
from embodia.policies.workload import SampleCost, Workload
from embodia.training.estimate.memory import MASTER_BYTES, counts, local_experts, sharded_counts
from embodia.training.layout import Layout
from embodia.training.recipe import Recipe

_INTRA_NODE_BYTES_PER_SECOND = 20e9  # PCIe, for each GPU
_SECONDS_PER_HOP = 1e-5  # from one node of a ring to the next
_SECONDS_PER_DECODED_PIXEL = 12e-9  # H.264 on one busy server core; resizing it takes about as long again
_SECONDS_TO_LAUNCH_A_BLOCK = 1e-3
_COMPRESSED_BYTES = 1 + 4 / 256  # for each value, with its share of a scale
_RECOMPUTED_SHARE = {"none": 0, "cheap": 0.03, "all": 1 / 3}  # of a block's forward and backward time
_OVERLAP_COST = 0.1  # the share of hidden communication's time that it takes from the GPU all the same


@dataclass(frozen=True)
class Hardware:
    """These figures describe the machines that an estimate assumes."""

    tflops: float = gpu_models.H100.tflops  # a GPU's peak in bf16
    mfu: float = 0.4  # the share of that peak which training reaches
    bandwidth: float = 400  # Gbit/s, of a node
    cores: int = 8  # for each GPU


@dataclass(frozen=True)
class Traffic:
    """Traffic is what the collectives of one step move."""

    between_nodes: float  # bytes that each node receives
    inside_node: float  # bytes that each GPU receives from its node

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic(self.between_nodes + other.between_nodes, self.inside_node + other.inside_node)


def flops(work: Workload, layout: Layout) -> float:
    """Count a step's operations on all ranks, without recomputation."""
    return layout.batch * fmean(sample.flops + sample.other_flops for sample in work.samples)


def traffic(recipe: Recipe, work: Workload, layout: Layout) -> Traffic:
    """Estimate a step's traffic, with collectives that bring each byte into a node once, as NCCL's do."""
    total = _trained_unit_traffic(recipe, work, layout)
    if layout.spreads_experts:
        total += _expert_traffic(work, layout)
    if work.frozen:
        frozen_parameters = counts(work.frozen, layout.frozen_shard).whole.all
        gathered = recipe.compute_bytes * frozen_parameters * len(layout.local_batch(0).loads)
        total += _gather_traffic(gathered, layout.frozen_shard, layout)
    # Ranks that split a sequence exchange in each block's forward and backward, and in any recomputation.
    exchanges = sum(2 if level == "none" else 3 for level in layout.recompute)
    bytes_per_sample = fmean(sample.shared for sample in work.samples)
    exchanged = exchanges * bytes_per_sample * layout.batch / layout.data_parallel
    return total + _gather_traffic(exchanged, layout.sequence, layout)


def _trained_unit_traffic(recipe: Recipe, work: Workload, layout: Layout) -> Traffic:
    """Estimate the traffic of gathering the trained unit's weights and of summing its gradients."""
    whole, block, rest = sharded_counts(work, layout)
    if layout.weights == "rank":
        gathered_bytes = recipe.compute_bytes * whole.all
    else:
        regathered = whole.all - block.all - rest.all  # backward finds the last block and the rest in place
        gathered_bytes = recipe.compute_bytes * layout.accumulation * (whole.all + regathered)
    reduced_values = whole.trained if layout.gradients == "rank" else whole.trained * layout.accumulation
    inside = _remote_share(layout.shards_per_node) * (gathered_bytes + recipe.gradient_bytes * reduced_values)

    # What a node retains crosses between nodes only once.
    if layout.weights == "node":
        gathered_bytes = recipe.compute_bytes * whole.all
    if layout.gradients == "node":
        reduced_values = whole.trained
    nodes = layout.nodes_per_replica
    replicas_per_node = layout.cluster.per_node // layout.shards_per_node
    # The replicas all-reduce this node's shards, which is a reduce-scatter and an all-gather.
    all_reduced_share = 2 * _remote_share(layout.replicas / replicas_per_node) / nodes
    value_bytes = _COMPRESSED_BYTES if layout.compressed else recipe.gradient_bytes
    between = _remote_share(nodes) * gathered_bytes
    between += reduced_values * value_bytes * (_remote_share(nodes) + all_reduced_share)
    return Traffic(between, inside)


def _expert_traffic(work: Workload, layout: Layout) -> Traffic:
    """Estimate the traffic of sending tokens to experts that are chosen evenly, and of their gradients."""
    # Tokens go there and back in each block's forward and backward, and in any recomputation.
    exchanges = sum(4 if level == "none" else 6 for level in layout.recompute)
    sent = exchanges * fmean(sample.routed for sample in work.samples) * layout.batch / layout.data_parallel
    replicas_per_node = layout.cluster.per_node // layout.shards_per_node
    summed = 2 * MASTER_BYTES * local_experts(work, layout).trained  # over the replicas
    between = sent * _remote_share(layout.nodes_per_replica) * layout.cluster.per_node
    between += summed * _remote_share(layout.replicas / replicas_per_node) * layout.shards_per_node
    return Traffic(between, sent * (layout.shards_per_node - 1) / layout.shard)


def _gather_traffic(size: float, ranks: int, layout: Layout) -> Traffic:
    """Return the traffic of gathering `size` bytes that are sharded over `ranks` consecutive ranks."""
    ranks_in_node = math.gcd(ranks, layout.cluster.per_node)
    return Traffic(size * _remote_share(ranks / ranks_in_node), size * _remote_share(ranks_in_node))


def _remote_share(shards: float) -> float:
    """Return the share of a tensor that the holder of one of its `shards` lacks."""
    return 1 - 1 / max(shards, 1)


def _network_seconds(moved: Traffic, hardware: Hardware) -> float:
    return moved.between_nodes * 8 / (hardware.bandwidth * 1e9)


def _network_hops(work: Workload, layout: Layout) -> int:
    """Count the hops between nodes that a step's ring collectives take, each of which adds latency."""
    blocks = len(work.trained.blocks)
    gathers = blocks * 2 * layout.accumulation if layout.weights == "nobody" else blocks
    return (gathers + blocks) * (layout.nodes_per_replica - 1) + 2 * blocks * (layout.replicas - 1)


def _compute_and_communication_seconds(
    recipe: Recipe, work: Workload, layout: Layout, hardware: Hardware
) -> tuple[float, float]:
    """Return a step's time for computing, with the waits that it cannot avoid, and for communicating."""
    moved = traffic(recipe, work, layout)
    network = _network_seconds(moved, hardware)
    latency = _network_hops(work, layout) * _SECONDS_PER_HOP
    communication = network + moved.inside_node / _INTRA_NODE_BYTES_PER_SECOND + latency

    compute = flops(work, layout) / layout.cluster.ranks / (hardware.tflops * 1e12 * hardware.mfu)
    micro_batch = compute / layout.accumulation
    forward = micro_batch / 3
    backward = 2 * micro_batch / 3
    # Retained weights cross the network once, and have only the first micro-batch's forward to hide behind.
    # Retained gradients have only the last one's backward. Each counts as half of the traffic.
    if layout.weights != "nobody":
        compute += max(network / 2 - forward, 0)
    if layout.gradients != "nobody":
        compute += max(network / 2 - backward, 0)
    return compute, communication


def seconds(recipe: Recipe, work: Workload, layout: Layout, hardware: Hardware) -> float:
    """Estimate a step's time. Communication overlaps with computation, but for the first block's."""
    compute, communication = _compute_and_communication_seconds(recipe, work, layout, hardware)
    return max(compute, communication) + min(compute, communication) / len(work.trained.blocks)


def in_first_epoch(work: Workload) -> Workload:
    """Return the workload while the caches are still empty."""
    samples = [
        replace(sample, other_flops=sample.other_flops + sample.cached_flops) for sample in work.samples
    ]
    return replace(work, samples=tuple(samples))


def decoding_seconds(
    recipe: Recipe, work: Workload, layout: Layout, hardware: Hardware, first_epoch: bool
) -> float:
    """Estimate how long the loaders need for a step's videos. They work while the GPUs do."""
    window = recipe.policy.window

    def decoded_frames(sample: SampleCost) -> float:
        if not first_epoch and (sample.caches_pictures or sample.cached_flops):
            return 0
        if sample.caches_pictures:
            return 2  # an epoch has about as many windows as frames, so each costs a frame and its resizing
        return (window.past + window.future + layout.span) / layout.span

    pixels = fmean(decoded_frames(sample) * sample.recorded_pixels for sample in work.samples)
    threads = max(hardware.cores - 1, 1)
    if recipe.loader_threads != "auto":
        threads = min(threads, recipe.loader_threads)
    return _SECONDS_PER_DECODED_PIXEL * pixels * layout.batch / layout.data_parallel / threads


def cost(recipe: Recipe, work: Workload, layout: Layout) -> float:
    """Return the figure that layouts are ranked by, which is roughly a step's seconds.

    It assumes the default hardware, so that `plan` and `train` always agree.
    """
    hardware = Hardware()
    compute, communication = _compute_and_communication_seconds(recipe, work, layout, hardware)
    recomputed = fmean(_RECOMPUTED_SHARE[level] for level in layout.recompute)
    overlapped = max(compute * (1 + recomputed), communication)
    launching = _SECONDS_TO_LAUNCH_A_BLOCK * len(layout.recompute) * layout.accumulation
    # Traffic between nodes counts in full even where it could hide: the network is shared with other jobs,
    # and its slowest link sets the pace for all.
    network = _network_seconds(traffic(recipe, work, layout), hardware)
    return overlapped + _OVERLAP_COST * communication + network + launching
