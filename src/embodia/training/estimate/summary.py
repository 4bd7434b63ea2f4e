"""This module gathers the estimates of a job into the figures that `embodia plan` reports."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from embodia.policies.workload import Workload
from embodia.training.estimate import memory, speed
from embodia.training.layout import Layout
from embodia.training.recipe import Recipe


def sizes(recipe: Recipe, work: Workload, layout: Layout) -> dict[str, Any]:
    """Count a job's parameters, and estimate its memory, traffic and checkpoints in bytes."""
    trained = work.trained.whole.count().trained
    copies = 2 if recipe.optimizer.ema else 1  # of the trained weights
    parts = memory.peak(recipe, work, layout)
    return {
        "trainable_tensors": sum(1 for _, _, trains in work.trained.whole.tensors if trains),
        "trainable_parameters": trained,
        "total_parameters": work.total_parameters,
        "nodes": layout.cluster.nodes,
        "gpus_per_node": layout.cluster.per_node,
        "layout": layout.summary(),
        "peak_bytes_per_gpu": sum(parts.values()),
        "peak_bytes_by_part": parts,
        "usable_bytes_per_gpu": round(layout.cluster.memory),
        "bytes_between_nodes": round(speed.traffic(recipe, work, layout).between_nodes),
        "checkpoint_bytes": {
            "policy": trained * copies * recipe.compute_bytes,
            "resume": trained * (copies + memory.ADAM_MOMENTS) * memory.MASTER_BYTES,
        },
    }


def times(
    recipe: Recipe, work: Workload, layout: Layout, hardware: speed.Hardware, windows: Sequence[int]
) -> dict[str, Any]:
    """Estimate a run's time. `windows` has each data set's size. If it is empty, no window comes twice."""

    def step(first_epoch: bool) -> dict[str, float]:
        step_work = speed.in_first_epoch(work) if first_epoch else work
        decoding = speed.decoding_seconds(recipe, work, layout, hardware, first_epoch)
        return {
            "seconds_per_step": max(speed.seconds(recipe, step_work, layout, hardware), decoding),
            "decoding_seconds_per_step": decoding,
            "flops_per_step": speed.flops(step_work, layout),
        }

    first = step(first_epoch=True)
    later = step(first_epoch=False)
    first_steps = min(math.ceil(sum(windows) / recipe.batch), recipe.steps) if windows else recipe.steps
    later_steps = recipe.steps - first_steps
    seconds = first_steps * first["seconds_per_step"] + later_steps * later["seconds_per_step"]
    cached = [count * sample.cached_bytes for count, sample in zip(windows, work.samples, strict=False)]
    return later | {
        "first_pass": first | {"steps": first_steps},
        "cache_bytes": sum(cached) if windows else None,
        "hardware": asdict(hardware),
        "hours": seconds / 3600,
    }
