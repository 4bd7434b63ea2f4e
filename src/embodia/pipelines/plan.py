"""What a training job needs and costs, before any GPU is rented. It loads no weights."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from embodia import checkpoints
from embodia.datasets.card import load_card
from embodia.datasets.dataset import Dataset
from embodia.datasets.mix import Mix, split
from embodia.datasets.windows import Windows
from embodia.embodiment import Embodiment
from embodia.errors import InputError
from embodia.platform import settings
from embodia.platform.files import location
from embodia.policies import PolicySpec
from embodia.policies.workload import Workload
from embodia.training import memory, speed
from embodia.training import plan as planning
from embodia.training.layout import Cluster, Layout
from embodia.training.recipe import Recipe

GPU_MEMORY = 79  # GiB; an H100's
_GPUS_PER_NODE = 8


def plan(
    recipe_name: str | Path,
    data: Sequence[str | Path] = (),
    *,
    card: str | None = None,
    nodes: int | None = None,
    gpus_per_node: int | None = None,
    gpu_memory: float = GPU_MEMORY,
    hardware: speed.Hardware | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Without `nodes`, it plans for the smallest cluster that fits. `gpu_memory` is in GiB."""
    recipe = settings.load("recipe", recipe_name, Recipe, overrides)
    if data:
        datasets = [Dataset(path, load_card(card) if card else None) for path in data]
        work = workload(recipe, starting_point(recipe), training_windows(recipe, datasets))
    else:
        work = workload(recipe, starting_point(recipe), load_card(card or recipe.plan_card).embodiment)
    per_node, usable = gpus_per_node or _GPUS_PER_NODE, planning.usable(recipe, gpu_memory * 2**30)
    cluster = Cluster((nodes or 1) * per_node, per_node, usable)
    if nodes is None and (enough := planning.smallest(recipe, work, per_node, usable)):
        cluster = enough if gpus_per_node is None or enough.nodes > 1 else cluster
    planning.check(recipe, work, cluster.ranks)
    layout = planning.choose(recipe, work, cluster)
    fits = planning.fits(recipe, work, layout)
    return _figures(recipe, work, layout, hardware or speed.Hardware()) | {
        "assumed_card": None if data else card or recipe.plan_card,
        "fits": fits,
        "refusal": None if fits else str(planning.refusal(recipe, work, layout)),
    }


def _figures(recipe: Recipe, work: Workload, layout: Layout, hardware: speed.Hardware) -> dict[str, Any]:
    trained, copies = work.trained.whole.count().trained, 1 + recipe.optimizer.ema
    parts, seconds = memory.peak(recipe, work, layout), speed.seconds(recipe, work, layout, hardware)
    return {
        "trainable_tensors": sum(trains for _, _, trains in work.trained.whole.tensors),
        "trainable_parameters": trained,
        "total_parameters": work.total_parameters,
        "nodes": layout.cluster.nodes,
        "gpus_per_node": layout.cluster.per_node,
        "layout": layout.summary(),
        "peak_bytes_per_gpu": sum(parts.values()),
        "peak_bytes_by_part": parts,
        "usable_bytes_per_gpu": round(layout.cluster.memory),
        "bytes_between_nodes": round(speed.traffic(recipe, work, layout).between_nodes),
        "flops_per_step": speed.flops(work, layout),
        "checkpoint_bytes": {
            "policy": trained * copies * recipe.compute_bytes,
            "resume": trained * (copies + 2) * memory.MASTER_BYTES,
        },
        "hardware": asdict(hardware),
        "seconds_per_step": seconds,
        "hours": seconds * recipe.steps / 3600,
    }


def workload(
    recipe: Recipe, model: str | PolicySpec, data: Sequence[Windows] | Embodiment, *, eager: bool = False
) -> Workload:
    """`eager` is for a machine that is known to lack a compiler."""
    return recipe.policy.workload(model, data, getattr(torch, recipe.precision), recipe.compile and not eager)


def training_windows(recipe: Recipe, datasets: Sequence[Dataset]) -> list[Windows]:
    training = [split(dataset, recipe.data, recipe.policy.window)[0] for dataset in datasets]
    Mix(training, recipe.data, recipe.seed)  # it refuses weights that do not go with the data sets
    return training


def starting_point(recipe: Recipe) -> str | PolicySpec:
    if not checkpoints.holds_checkpoints(location(recipe.model)):
        return recipe.model
    checkpoint = checkpoints.find(recipe.model)[-1]
    if (kind := checkpoint.manifest.policy.type) != recipe.policy.type:
        raise InputError(f"{checkpoint.path} is a {kind} policy, and the recipe trains {recipe.policy.type}.")
    return checkpoint.as_base()
