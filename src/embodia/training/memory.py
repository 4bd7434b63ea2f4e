"""Chooses how much to recompute: no more than memory demands, and cheap operations first."""

from collections.abc import Sequence
from typing import Literal

from embodia.platform.tensors import local
from embodia.policies import Footprint, Unit

Recompute = Literal["none", "cheap", "all"]

USABLE = 0.9  # of a device's memory; the rest is for its allocator, its kernels and the collectives


def parameter_bytes(units: Sequence[Unit], compute_bytes: int, ema: bool) -> int:
    """An estimate for one rank: its shards with their gradients and state, and the weights in flight."""
    copies = 4 + ema  # weights, gradients and Adam's two moments
    shards = sum(
        local(p).nbytes * (copies if p.requires_grad else 1) for u in units for p in u.root.parameters()
    )
    in_flight = 0
    for unit in units:
        sizes = [sum(p.numel() for p in block.parameters()) for block in unit.blocks]
        outside = sum(p.numel() for p in unit.root.parameters()) - sum(sizes)
        # This block and the next; when training, also its gradients and the buffer that reduces them.
        in_flight = max(in_flight, (2 * max(sizes) + outside) * (2 if unit.trains else 1) * compute_bytes)
    return shards + in_flight


def activation_bytes(footprint: Footprint, levels: Sequence[Recompute]) -> int:
    """The most that is held at once in backward: what the blocks so far keep, and one block at work."""
    keeps = {"none": footprint.kept, "cheap": footprint.products, "all": footprint.inputs}
    held = peak = 0
    for level in levels:
        peak = max(peak, held + footprint.kept + footprint.products // 2)
        held += keeps[level]
    return peak


def choose(footprint: Footprint, blocks: int, budget: float) -> list[Recompute]:
    """`budget` is in bytes, for activations. If nothing fits it, every block is recomputed."""
    levels: list[Recompute] = ["none"] * blocks
    steps: tuple[Recompute, ...] = ("cheap", "all")
    for level in steps:
        for block in range(blocks - 1):  # backward starts at the last block, so recomputing it saves nothing
            if activation_bytes(footprint, levels) <= budget:
                return levels
            levels[block] = level
    return levels
