"""What a training job needs and costs, before any GPU is rented. It loads no weights."""

import math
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
from embodia.platform import gpu_models
from embodia.platform.config import settings
from embodia.platform.storage.files import location
from embodia.policies import PolicySpec
from embodia.policies.workload import Workload
from embodia.training.estimate import layouts, memory, speed
from embodia.training.layout import Cluster, Layout
from embodia.training.recipe import Recipe

GPU_MEMORY = gpu_models.H100.memory  # GiB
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
    if data:
        datasets = [Dataset(path, load_card(card) if card else None) for path in data]
        training = training_windows(recipe, datasets)
        work, windows = workload(recipe, starting_point(recipe), training), list(map(len, training))
    else:
        work = workload(recipe, starting_point(recipe), load_card(card or recipe.plan_card).embodiment)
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
        _figures(recipe, work, layout)
        | times(recipe, work, layout, machine, windows)
        | {
            "gpu": model.name if gpu else None,
            "assumed_card": None if data else card or recipe.plan_card,
            "fits": fits,
            "refusal": None if fits else str(layouts.refusal(recipe, work, layout)),
        }
    )


def _figures(recipe: Recipe, work: Workload, layout: Layout) -> dict[str, Any]:
    trained, copies = work.trained.whole.count().trained, 1 + recipe.optimizer.ema
    parts = memory.peak(recipe, work, layout)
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
        "checkpoint_bytes": {
            "policy": trained * copies * recipe.compute_bytes,
            "resume": trained * (copies + 2) * memory.MASTER_BYTES,
        },
    }


def times(
    recipe: Recipe, work: Workload, layout: Layout, hardware: speed.Hardware, windows: Sequence[int]
) -> dict[str, Any]:
    """Estimate a run's time. `windows` has each data set's size. If it is empty, no window comes twice."""

    def step(first_pass: bool) -> dict[str, float]:
        its_work = speed.in_first_pass(work) if first_pass else work
        decoding = speed.decoding_seconds(recipe, work, layout, hardware, first_pass)
        return {
            "seconds_per_step": max(speed.seconds(recipe, its_work, layout, hardware), decoding),
            "decoding_seconds_per_step": decoding,
            "flops_per_step": speed.flops(its_work, layout),
        }

    first, later = step(first_pass=True), step(first_pass=False)
    first_steps = min(math.ceil(sum(windows) / recipe.batch), recipe.steps) if windows else recipe.steps
    seconds = (
        first_steps * first["seconds_per_step"] + (recipe.steps - first_steps) * later["seconds_per_step"]
    )
    cached = [count * sample.cached_bytes for count, sample in zip(windows, work.samples, strict=False)]
    return later | {
        "first_pass": first | {"steps": first_steps},
        "cache_bytes": sum(cached) if windows else None,
        "hardware": asdict(hardware),
        "hours": seconds / 3600,
    }


def workload(recipe: Recipe, model: str | PolicySpec, data: Sequence[Windows] | Embodiment) -> Workload:
    return recipe.policy.workload(model, data, getattr(torch, recipe.precision), recipe.compile)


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
