"""What a training job needs and costs, before any GPU is rented. It loads no weights."""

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

_GPUS_PER_NODE = 8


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
    model = gpu_models.named(gpu) if gpu else gpu_models.H100
    machine = speed.Hardware(**{"tflops": model.tflops, **(hardware or {})})
    recipe = settings.load("recipe", recipe_name, Recipe, overrides)
    start = starting_point(recipe.model, recipe.policy)
    if data:
        datasets = [Dataset(path, load_card(card) if card else None) for path in data]
        training = training_windows(recipe, datasets)
        work, windows = recipe.workload(start, training), list(map(len, training))
    else:
        work = recipe.workload(start, load_card(card or recipe.plan_card).embodiment)
        windows = []
    per_node = gpus_per_node or _GPUS_PER_NODE
    usable = layouts.usable(recipe, (gpu_memory or model.memory) * 2**30)
    cluster = Cluster((nodes or 1) * per_node, per_node, usable)
    if nodes is None and (enough := layouts.smallest(recipe, work, per_node, usable)):
        cluster = enough if gpus_per_node is None or enough.nodes > 1 else cluster
    layouts.check(recipe, work, cluster.ranks)
    layout = layouts.choose(recipe, work, cluster)
    fits = layouts.fits(recipe, work, layout)
    return (
        summary.sizes(recipe, work, layout)
        | summary.times(recipe, work, layout, machine, windows)
        | {
            "gpu": model.name if gpu else None,
            "assumed_card": None if data else card or recipe.plan_card,
            "fits": fits,
            "refusal": None if fits else str(layouts.refusal(recipe, work, layout)),
        }
    )
