"""This module estimates what a training job needs and costs. It takes no GPU, and loads no weights."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from embodia.checkpoints.resolve import starting_point
from embodia.datasets.card import load_card
from embodia.datasets.dataset import Dataset
from embodia.platform import gpu_models
from embodia.platform.config import settings
from embodia.stages.train.stage import training_windows
from embodia.training.estimate import layouts, speed, summary
from embodia.training.layout import Cluster
from embodia.training.recipe import Recipe

_DEFAULT_GPUS_PER_NODE = 8
_GIB = 2**30


def plan(
    recipe_name: str | Path,
    data: Sequence[str | Path] = (),
    *,
    card: str | None = None,
    nodes: int | None = None,
    gpus_per_node: int | None = None,
    gpu: str | None = None,
    gpu_memory: float | None = None,
    hardware: Mapping[str, Any] | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Plan a job. Without `nodes`, it is for the smallest cluster that fits.

    `gpu_memory`, in GiB, and the fields of `speed.Hardware` in `hardware` override what is known of `gpu`.
    """
    gpu_model = gpu_models.named(gpu) if gpu else gpu_models.H100
    machine = speed.Hardware(**{"tflops": gpu_model.tflops, **(hardware or {})})
    recipe = settings.load("recipe", recipe_name, Recipe, overrides)
    start = starting_point(recipe.model, recipe.policy)
    if data:
        assumed_card = None
        datasets = [Dataset(path, load_card(card) if card else None) for path in data]
        windows_by_dataset = training_windows(recipe, datasets)
        workload = recipe.workload(start, windows_by_dataset)
        window_counts = [len(windows) for windows in windows_by_dataset]
    else:
        assumed_card = card or recipe.plan_card
        workload = recipe.workload(start, load_card(assumed_card).embodiment)
        window_counts = []

    per_node = gpus_per_node or _DEFAULT_GPUS_PER_NODE
    usable_bytes = layouts.usable_bytes(recipe, (gpu_memory or gpu_model.memory) * _GIB)
    cluster = Cluster((nodes or 1) * per_node, per_node, usable_bytes)
    if nodes is None:
        smallest = layouts.smallest_cluster(recipe, workload, per_node, usable_bytes)
        # Whoever says how many GPUs a node has gets a plan for all of them, even if fewer would do.
        if smallest and (gpus_per_node is None or smallest.nodes > 1):
            cluster = smallest

    layouts.check(recipe, workload, cluster.ranks)
    layout = layouts.choose(recipe, workload, cluster)
    fits = layouts.fits(recipe, workload, layout)
    return {
        **summary.sizes(recipe, workload, layout),
        **summary.times(recipe, workload, layout, machine, window_counts),
        "gpu": gpu_model.name if gpu else None,
        "assumed_card": assumed_card,
        "fits": fits,
        "refusal": None if fits else str(layouts.refusal(recipe, workload, layout)),
    }
