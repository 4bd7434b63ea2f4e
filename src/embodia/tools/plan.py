"""This module estimates what a training job needs and costs. It takes no GPU, and loads no weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from embodia.checkpoints.resolve import starting_point
from embodia.datasets.card import load_card
from embodia.datasets.dataset import Dataset
from embodia.errors import InputError
from embodia.platform import gpu_models
from embodia.platform.config import settings
from embodia.policies.workload import Workload
from embodia.stages.reinforce.gpus import bytes_for_rollouts
from embodia.stages.train.stage import training_windows
from embodia.tools import plan_reinforcement
from embodia.training import recipe_kind
from embodia.training.estimate import layouts, speed, summary
from embodia.training.estimate.memory import GIB
from embodia.training.layout import Cluster
from embodia.training.recipe import Recipe

_DEFAULT_GPUS_PER_NODE = 8
_DEFAULT_EPISODE_STEPS = 520  # LIBERO-10's limit


@dataclass(frozen=True)
class _Machines:
    """These are the machines to plan for. What is None, the plan chooses."""

    nodes: int | None
    gpus_per_node: int | None
    gpu_bytes: float
    hardware: speed.Hardware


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
    rollout_gpus: int | None = None,
    episode_steps: int | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Plan a job. Without `nodes`, it is for the smallest cluster that fits.

    `gpu_memory`, in GiB, and the fields of `speed.Hardware` in `hardware` override what is known of `gpu`.
    """
    gpu_model = gpu_models.named(gpu) if gpu else gpu_models.H100
    rates = speed.Hardware(**{"tflops": gpu_model.tflops, **(hardware or {})})
    machines = _Machines(nodes, gpus_per_node, (gpu_memory or gpu_model.memory) * GIB, rates)
    overrides = overrides or {}
    if recipe_kind.is_for_reinforcement(recipe_name, overrides):
        if data:
            raise InputError(f"The recipe {recipe_name} learns in a simulator. Leave out --data.")
        steps = episode_steps or _DEFAULT_EPISODE_STEPS
        figures = _of_reinforcement(recipe_name, overrides, card, machines, rollout_gpus, steps)
    elif rollout_gpus or episode_steps:
        raise InputError(
            f"The recipe {recipe_name} plays no episodes. Leave out --rollout-gpus and --episode-steps."
        )
    else:
        figures = _of_imitation(recipe_name, overrides, card, machines, data)
    return figures | {"gpu": gpu_model.name if gpu else None}


def _of_imitation(
    name: str | Path,
    overrides: Mapping[str, Any],
    card: str | None,
    machines: _Machines,
    data: Sequence[str | Path],
) -> dict[str, Any]:
    recipe = settings.load("recipe", name, Recipe, overrides)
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
    cluster = _cluster(recipe, workload, machines)
    return _of_ranks(recipe, workload, cluster, machines, window_counts) | {"assumed_card": assumed_card}


def _of_reinforcement(
    name: str | Path,
    overrides: Mapping[str, Any],
    card: str | None,
    machines: _Machines,
    rollout_gpus: int | None,
    episode_steps: int,
) -> dict[str, Any]:
    """Plan the ranks as for imitation, and as many GPUs again for rollouts, unless one GPU can do both."""
    recipe, workload, assumed_card = plan_reinforcement.load(name, overrides, card)
    cluster = _cluster(recipe, workload, machines)
    rollout_bytes = bytes_for_rollouts(recipe, workload)
    if rollout_gpus is None:
        rollout_gpus = cluster.ranks
        shared = replace(cluster, memory=layouts.usable_bytes(recipe, machines.gpu_bytes - rollout_bytes))
        if cluster.ranks == 1 and layouts.fits(recipe, workload, layouts.choose(recipe, workload, shared)):
            cluster = shared
            rollout_gpus = 0
    figures = _of_ranks(recipe, workload, cluster, machines)
    figures["assumed_card"] = assumed_card
    figures |= plan_reinforcement.rounds(
        recipe,
        workload,
        machines.hardware,
        ranks=cluster.ranks,
        seconds_per_step=figures["seconds_per_step"],
        rollout_gpus=rollout_gpus,
        episode_steps=episode_steps,
    )
    figures["rollout"]["bytes_per_gpu"] = rollout_bytes
    if rollout_bytes > machines.gpu_bytes:
        figures["fits"] = False
        figures["refusal"] = (
            f"This job does not fit: each GPU that plays episodes holds the whole policy, which by estimate "
            f"needs {rollout_bytes / GIB:.3g} GiB of {machines.gpu_bytes / GIB:.3g}. Choose a larger --gpu."
        )
    return figures


def _cluster(recipe: Recipe, workload: Workload, machines: _Machines) -> Cluster:
    """Return the ranks that were asked for, or else the fewest that fit."""
    per_node = machines.gpus_per_node or _DEFAULT_GPUS_PER_NODE
    usable_bytes = layouts.usable_bytes(recipe, machines.gpu_bytes)
    if machines.nodes is None:
        smallest = layouts.smallest_cluster(recipe, workload, per_node, usable_bytes)
        # Whoever says how many GPUs a node has gets a plan for all of them, even if fewer would do.
        if smallest and (machines.gpus_per_node is None or smallest.nodes > 1):
            return smallest
    cluster = Cluster((machines.nodes or 1) * per_node, per_node, usable_bytes)
    layouts.check(recipe, workload, cluster.ranks)
    return cluster


def _of_ranks(
    recipe: Recipe, workload: Workload, cluster: Cluster, machines: _Machines, windows: Sequence[int] = ()
) -> dict[str, Any]:
    """Choose the ranks' layout, and estimate their memory and time. `windows` has each data set's size."""
    layout = layouts.choose(recipe, workload, cluster)
    fits = layouts.fits(recipe, workload, layout)
    return {
        **summary.sizes(recipe, workload, layout),
        **summary.times(recipe, workload, layout, machines.hardware, windows),
        "fits": fits,
        "refusal": None if fits else str(layouts.refusal(recipe, workload, layout)),
    }
