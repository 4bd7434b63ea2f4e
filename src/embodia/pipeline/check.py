"""This module checks a job before any work, so that a mistake in its last stage does not wait for the first.

Each stage checks itself. What is left here concerns several stages, or the pipeline's own keys.
"""

import math
from collections.abc import Mapping
from pathlib import Path

from embodia.checkpoints.policy_ref import PlannedPolicy
from embodia.checkpoints.resolve import starting_point
from embodia.datasets.mix import split
from embodia.errors import InputError
from embodia.eval.suite import Suite
from embodia.pipeline.sweep import Variant
from embodia.platform import cluster, devices, drivers
from embodia.platform.config import settings
from embodia.policies.workload import Workload
from embodia.stages.evaluate import Evaluate
from embodia.stages.export import Export
from embodia.stages.record.collecting import seeds_within_reach
from embodia.stages.reinforce import Reinforce, gpus
from embodia.stages.train import Train
from embodia.training.estimate import layouts, memory, speed, summary
from embodia.training.layout import Cluster, Layout
from embodia.training.on_policy.episodes import TRAINING_SEEDS
from embodia.training.recipe import Recipe

_GIB = 2**30
_TOO_SMALL = "This machine is too small: set RAY_ADDRESS, and name the `cluster`. "
_UNPLANNED = "name a `cluster` to have its memory planned"


def open_evaluations(variant: Variant) -> dict[str, Evaluate]:
    """Return an eval stage without policies for each suite, by the suite's short name."""
    keys = variant.keys
    section = variant.pipeline.eval
    stages: dict[str, Evaluate] = {}
    if section is None:
        return stages
    for name in section.suite:
        title = Path(name).stem
        with keys.blaming("eval.suite"):
            if title in stages:
                raise InputError(f"two suites are called {title}. Remove or rename one.")
            settings.locate("suite", name)
        stage = Evaluate(
            [],
            name,
            workers=section.workers,
            select=section.select,
            overrides=keys.under("eval.set"),
            planner=section.planner,
        )
        assert stage.suite  # a mistake in the suite's file already names its place
        with keys.blaming("eval"):
            assert stage.resolved_suite
            stage.inputs()
        stages[title] = stage
    return stages


def later_stages(variant: Variant, train: Train, evaluations: Mapping[str, Evaluate]) -> None:
    """Check the eval and export stages against the policy that `train` will make."""
    policy = train.planned_policy()
    for stage in evaluations.values():
        with variant.keys.blaming("eval.suite"):
            stage.with_policies([policy]).check()
        _check_seeds(variant, stage.suite)
    export = variant.pipeline.export
    if export:
        with variant.keys.blaming("export"):
            Export(policy, export.to, export.embodiment).check()


def _check_seeds(variant: Variant, suite: Suite) -> None:
    """Refuse to evaluate in scenes that the demonstrations may have recorded, or that practice may meet."""
    if variant.pipeline.reinforce and _overlap(TRAINING_SEEDS, suite.seeds):
        with variant.keys.blaming("eval.set.seed"):
            raise InputError(
                f"reinforcement learning practises on the seeds from {TRAINING_SEEDS.start:,} to "
                f"{TRAINING_SEEDS.stop:,}. Move the suite's out of that range."
            )
    for name, data in variant.pipeline.data.items():
        if not data.episodes or data.replay:
            continue
        recorded = seeds_within_reach(data.episodes, data.seed)
        if _overlap(recorded, suite.seeds):
            with variant.keys.blaming("eval.set.seed"):
                raise InputError(
                    f"{name} would be evaluated on seeds that its demonstrations may use. "
                    f"Move the suite's to {recorded.stop} or above."
                )


def _overlap(seeds: range, others: range) -> bool:
    return seeds.start < others.stop and others.start < seeds.stop


def training(variant: Variant, train: Train, *, ranks_by_error: bool, here: bool) -> str:
    """Check the train stage, and that it fits its machines. Returns a remark with the estimate.

    With `here`, the job is about to start from this machine.
    """
    with variant.keys.blaming("train"):
        if ranks_by_error:
            _require_held_out(train)
        workload = train.workload
    with variant.keys.blaming("cluster" if variant.pipeline.cluster else "train"):
        train.check()
    remark = _UNPLANNED
    for key, machines in _clusters(variant, here).items():
        layout, remark = _fit(variant, key, train.recipe, workload, machines)
        if key == "cluster":
            assert variant.pipeline.cluster
            gpu = variant.pipeline.cluster.gpu_model
            sizes = [] if train.placeholders else [len(windows) for windows in train.windows]
            hours = summary.times(train.recipe, workload, layout, speed.Hardware(gpu.tflops), sizes)["hours"]
            remark += f", and {hours:,.1f} hours on {gpu.name}s"
    return remark


def _fit(
    variant: Variant, key: str, recipe: Recipe, workload: Workload, machines: Cluster
) -> tuple[Layout, str]:
    """Return a layout and a remark on its memory, or blame `key` for machines that are too small."""
    with variant.keys.blaming(key):
        layouts.check(recipe, workload, machines.ranks)
        layout = layouts.choose_fitting(recipe, workload, machines, "" if key == "cluster" else _TOO_SMALL)
    needed = memory.peak_bytes(recipe, workload, layout)
    ranks = f"each of {machines.ranks} ranks" if machines.ranks > 1 else "one rank"
    return layout, f"by estimate, {needed / _GIB:.3g} of {machines.memory / _GIB:.3g} GiB on {ranks}"


def reinforcement(variant: Variant, stage: Reinforce, train: Train, *, here: bool) -> str:
    """Check the reinforce stage, and that it fits its machines. Returns a remark with the estimate."""
    recipe = stage.recipe
    named = variant.pipeline.cluster
    with variant.keys.blaming("reinforce"):
        stage.check()
        if isinstance(stage.start, PlannedPolicy):
            model = starting_point(train.recipe.model, train.recipe.policy)
            workload: Workload = recipe.workload(model, train.datasets[0].embodiment)
        else:
            workload = stage.workload
    rollout_bytes = gpus.bytes_for_rollouts(recipe, workload)
    remark = _UNPLANNED
    if named:
        ranks = stage.workers or 1
        free_bytes = named.gpu_model.memory * _GIB - (0 if stage.rollout_gpus else rollout_bytes)
        machines = Cluster(
            ranks, math.gcd(ranks, named.gpus_per_node), layouts.usable_bytes(recipe, free_bytes)
        )
        _, remark = _fit(variant, "cluster", recipe, workload, machines)
    if _plans_for_this_machine(variant, here):
        division = gpus.Division(stage.workers)
        if stage.rollout_workers != 0:
            with variant.keys.blaming("reinforce"):
                gpu_count = len(devices.accelerator_sizes())
                division = gpus.divide(gpu_count, stage.workers, stage.rollout_gpus, private=True)
        shares_a_gpu = division.shared or stage.rollout_workers == 0
        machines = _this_machine(recipe, division.ranks, reserved=rollout_bytes if shares_a_gpu else 0)
        _, remark = _fit(variant, "reinforce", recipe, workload, machines)
    return remark


def _require_held_out(train: Train) -> None:
    recipe = train.recipe
    has_held_out = (
        recipe.data.held_out
        if dataset in train.placeholders
        else len(split(dataset, recipe.data, recipe.policy.window)[1])
        for dataset in train.datasets
    )
    if not any(has_held_out):
        raise InputError(
            "without a suite, a sweep is ranked on held-out episodes, and there are none. "
            "Raise train.set.data.held_out."
        )


def _clusters(variant: Variant, here: bool) -> dict[str, Cluster]:
    """Return the machines to plan for, by the key to blame. A cluster at RAY_ADDRESS is not asked."""
    recipe = variant.recipe
    named = variant.pipeline.cluster
    wanted_ranks = named.nodes * named.gpus_per_node if named else variant.pipeline.train.workers
    clusters = {}
    if named and wanted_ranks:
        usable = layouts.usable_bytes(recipe, named.gpu_model.memory * _GIB)
        clusters["cluster"] = Cluster(wanted_ranks, named.gpus_per_node, usable)
    if _plans_for_this_machine(variant, here):
        if here:
            drivers.refuse_unusable_gpu()
        clusters["train"] = _this_machine(recipe, wanted_ranks)
    return clusters


def _plans_for_this_machine(variant: Variant, here: bool) -> bool:
    return cluster.is_private() and (here or not variant.pipeline.cluster)


def _this_machine(recipe: Recipe, wanted_ranks: int | None, reserved: int = 0) -> Cluster:
    """Describe this machine: a rank for each GPU at most, or ranks that share the CPU's memory.

    `reserved` bytes of a GPU are left to others.
    """
    gpu_sizes = devices.accelerator_sizes()
    if gpu_sizes:
        ranks = min(wanted_ranks or len(gpu_sizes), len(gpu_sizes))
        return Cluster(ranks, ranks, layouts.usable_bytes(recipe, min(gpu_sizes) - reserved))
    ranks = wanted_ranks or 1
    return Cluster(ranks, ranks, layouts.usable_bytes(recipe, devices.memory(devices.kind()) / ranks))
