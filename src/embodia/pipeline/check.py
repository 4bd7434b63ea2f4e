"""This module checks a job before any work, so that a mistake in its last stage does not wait for the first.

Each stage checks itself. What is left here concerns several stages, or the pipeline's own keys.
"""

from collections.abc import Mapping
from pathlib import Path

from embodia.datasets.mix import split
from embodia.errors import InputError
from embodia.eval.suite import Suite
from embodia.pipeline.sweep import Variant
from embodia.platform import cluster, devices, drivers
from embodia.platform.config import settings
from embodia.stages.evaluate import Evaluate
from embodia.stages.export import Export
from embodia.stages.record.collecting import seeds_within_reach
from embodia.stages.train import Train
from embodia.training.estimate import layouts, memory, speed, summary
from embodia.training.layout import Cluster

_GIB = 2**30


def open_evaluations(variant: Variant) -> dict[str, Evaluate]:
    """Return an eval stage without policies for each suite, by the suite's short name."""
    keys = variant.keys
    wanted = variant.pipeline.eval
    stages: dict[str, Evaluate] = {}
    if wanted is None:
        return stages
    for name in wanted.suite:
        title = Path(name).stem
        with keys.blaming("eval.suite"):
            if title in stages:
                raise InputError(f"two suites are called {title}. Remove or rename one.")
            settings.locate("suite", name)
        stage = Evaluate(
            [], name, workers=wanted.workers, select=wanted.select, overrides=keys.under("eval.set")
        )
        stage.inputs()  # a mistake in the suite's file already names its place
        with keys.blaming("eval"):
            assert stage.resolved_suite
        stages[title] = stage
    return stages


def later_stages(variant: Variant, train: Train, evaluations: Mapping[str, Evaluate]) -> None:
    """Check the eval and export stages against the policy that `train` will make."""
    policy = train.planned_policy()
    for stage in evaluations.values():
        with variant.keys.blaming("eval.suite"):
            stage.with_policies([policy]).check()
        _check_seeds(variant, stage.suite)
    wanted = variant.pipeline.export
    if wanted:
        with variant.keys.blaming("export"):
            Export(policy, wanted.to, wanted.embodiment).check()


def _check_seeds(variant: Variant, suite: Suite) -> None:
    """Refuse to evaluate in scenes that the demonstrations may have shown."""
    for name, data in variant.pipeline.data.items():
        if not data.episodes or data.replay:
            continue
        shown = seeds_within_reach(data.episodes, data.seed)
        if shown.start < suite.seeds.stop and suite.seeds.start < shown.stop:
            with variant.keys.blaming("eval.set.seed"):
                raise InputError(
                    f"{name} would be evaluated on seeds that its demonstrations may use. "
                    f"Move the suite's to {shown.stop} or above."
                )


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
    remark = "name a `cluster` to have its memory planned"
    for key, machines in _clusters(variant, here).items():
        advice = (
            "This machine is too small: set RAY_ADDRESS, and name the `cluster`. " if key == "train" else ""
        )
        with variant.keys.blaming(key):
            layouts.check(train.recipe, workload, machines.ranks)
            layout = layouts.choose_fitting(train.recipe, workload, machines, advice)
        needed = memory.peak_bytes(train.recipe, workload, layout)
        ranks = f"each of {machines.ranks} ranks" if machines.ranks > 1 else "one rank"
        remark = f"by estimate, {needed / _GIB:.3g} of {machines.memory / _GIB:.3g} GiB on {ranks}"
        if key == "cluster":
            sizes = [] if train.placeholders else [len(windows) for windows in train.windows]
            hours = summary.times(train.recipe, workload, layout, speed.Hardware(), sizes)["hours"]
            remark += f", and {hours:,.1f} hours on H100s"
    return remark


def _require_held_out(train: Train) -> None:
    recipe = train.recipe
    has_some = (
        dataset in train.placeholders or len(split(dataset, recipe.data, recipe.policy.window)[1])
        for dataset in train.datasets
    )
    if not (recipe.data.held_out and any(has_some)):
        raise InputError(
            "without a suite, a sweep is ranked on held-out episodes, and there are none. "
            "Raise train.set.data.held_out."
        )


def _clusters(variant: Variant, here: bool) -> dict[str, Cluster]:
    """Return the machines to plan for, by the key to blame. A cluster at RAY_ADDRESS is not asked."""
    recipe = variant.recipe
    named = variant.pipeline.cluster
    wanted = named.nodes * named.gpus_per_node if named else variant.pipeline.train.workers
    found = {}
    if named and wanted:
        found["cluster"] = Cluster(
            wanted, named.gpus_per_node, layouts.usable(recipe, named.gpu_memory * _GIB)
        )
    if cluster.is_private() and (here or not named):
        if here:
            drivers.refuse_unusable_gpu()
        gpus = devices.accelerator_sizes()
        ranks = min(wanted or len(gpus), len(gpus)) or wanted or 1
        each = min(gpus) if gpus else devices.memory(devices.kind()) / ranks
        found["train"] = Cluster(ranks, ranks, layouts.usable(recipe, each))
    return found
