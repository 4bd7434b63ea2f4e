"""What can be refused before any work, so that a mistake in the last stage does not wait for the first."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from embodia.datasets.mix import Mix, split
from embodia.datasets.windows import Windows
from embodia.errors import InputError, unknown_name
from embodia.eval import eval_policy
from embodia.eval.resolved_suite import ResolvedSuite
from embodia.eval.suite import Suite
from embodia.pipeline.data import Prepared
from embodia.pipeline.schema import Export
from embodia.pipeline.sweep import Variant
from embodia.platform import cluster, devices, drivers
from embodia.platform.config import settings
from embodia.policies import PolicySettings
from embodia.stages.record.stage import seeds_within_reach
from embodia.tools import plan
from embodia.training.estimate import layouts, speed
from embodia.training.layout import Cluster


def open_suites(variant: Variant) -> dict[str, ResolvedSuite]:
    """By the name or path that the pipeline gives."""
    keys, arenas = variant.keys, dict[str, ResolvedSuite]()
    for name in variant.pipeline.eval.suite if variant.pipeline.eval else ():
        with keys.blaming("eval.suite"):
            if Path(name).stem in [Path(other).stem for other in arenas]:
                raise InputError(f"two suites are called {Path(name).stem}. Remove or rename one.")
            settings.locate("suite", name)
        suite = settings.load("suite", name, Suite, keys.under("eval.set"))
        with keys.blaming("eval"):
            arenas[name] = ResolvedSuite.open(suite)
    return arenas


def fit(variant: Variant, data: Sequence[Prepared], arenas: Mapping[str, ResolvedSuite]) -> None:
    """A policy has the embodiments of its data sets, and one of them must drive each simulator."""
    embodiments = dict(enumerate(one.dataset.embodiment for one in data))
    policy = f"a policy that is trained on {' and '.join(variant.pipeline.data)}"
    for arena in arenas.values():
        with variant.keys.blaming("eval.suite"):
            for task, robot in arena.embodiments.items():
                eval_policy.fitting(policy, embodiments, task, robot)
        _check_seeds(variant, arena.suite)
    if export := variant.pipeline.export:
        with variant.keys.blaming("export"):
            _check_export(export, variant.recipe.policy, data)


def _check_export(export: Export, policy: PolicySettings, data: Sequence[Prepared]) -> None:
    # Data sets with one embodiment share it, under the name of the first.
    names = list({one.dataset.embodiment: one.dataset.name for one in reversed(data)}.values())
    if export.to and export.to not in policy.LIBRARIES:
        raise InputError(f"{export.to} cannot load a {policy.type} policy. Leave out `to`.")
    if export.embodiment and export.embodiment not in names:
        raise unknown_name("embodiment", export.embodiment, names)
    if export.to == "lerobot" and not export.embodiment and len(names) > 1:
        raise InputError(f"LeRobot takes one embodiment. Set `embodiment` to {' or '.join(names)}.")


def _check_seeds(variant: Variant, suite: Suite) -> None:
    for name, data in variant.pipeline.data.items():
        if data.episodes and not data.replay:
            shown = seeds_within_reach(data.episodes, data.seed)
            if shown.start < suite.seeds.stop and suite.seeds.start < shown.stop:
                with variant.keys.blaming("eval.set.seed"):
                    raise InputError(
                        f"{name} would be evaluated on seeds that its demonstrations may use. "
                        f"Move the suite's to {shown.stop} or above."
                    )


def training(variant: Variant, data: Sequence[Prepared], *, ranks_by_error: bool, here: bool) -> str:
    """Returns what the plan says. With `here`, the job is about to start from this machine."""
    recipe, keys = variant.recipe, variant.keys
    with keys.blaming("train"):
        windows = _windows(variant, data, ranks_by_error)
        Mix(windows, recipe.data, recipe.seed)  # it refuses weights that do not go with the data sets
        work = plan.workload(recipe, plan.starting_point(recipe), windows)
        if variant.pipeline.train.workers:
            layouts.check(recipe, work, variant.pipeline.train.workers)
    outlook = "name a `cluster` to have its memory planned"
    for key, hardware in _clusters(variant, here).items():
        with keys.blaming(key):
            layouts.check(recipe, work, hardware.ranks)
            layout = layouts.choose(recipe, work, hardware)
            if not layouts.fits(recipe, work, layout):
                machine = "This machine is too small: set RAY_ADDRESS, and name the `cluster`. "
                raise InputError(f"{machine * (key == 'train')}{layouts.refusal(recipe, work, layout)}")
        needed, usable = layouts.peak_bytes(recipe, work, layout) / 2**30, hardware.memory / 2**30
        ranks = f"each of {hardware.ranks} ranks" if hardware.ranks > 1 else "one rank"
        outlook = f"by estimate, {needed:.3g} of {usable:.3g} GiB on {ranks}"
        if key == "cluster":
            sizes = [len(one) for one in windows] * all(one.exists for one in data)
            hours = plan.times(recipe, work, layout, speed.Hardware(), sizes)["hours"]
            outlook += f", and {hours:,.1f} hours on H100s"
    return outlook


def _windows(variant: Variant, data: Sequence[Prepared], must_hold_out: bool) -> list[Windows]:
    settings, shape = variant.recipe.data, variant.recipe.policy.window
    stretch = np.array([[0, 0, shape.reach + 1]])
    parts = [
        split(one.dataset, settings, shape) if one.exists else (Windows(one.dataset, stretch, shape),) * 2
        for one in data
    ]
    if must_hold_out and not (settings.held_out and any(len(held_out) for _, held_out in parts)):
        raise InputError(
            "without a suite, a sweep is ranked on held-out episodes, and there are none. "
            "Raise train.set.data.held_out."
        )
    return [windows for windows, _ in parts]


def _clusters(variant: Variant, here: bool) -> dict[str, Cluster]:
    """By the key to blame. A cluster at RAY_ADDRESS is not asked, as a dry run needs none."""
    recipe, named, found = variant.recipe, variant.pipeline.cluster, {}
    wanted = named.nodes * named.gpus_per_node if named else variant.pipeline.train.workers
    if named and wanted:
        found["cluster"] = Cluster(
            wanted, named.gpus_per_node, layouts.usable(recipe, named.gpu_memory * 2**30)
        )
    if cluster.is_private() and (here or not named):
        if here:
            drivers.refuse_unusable_gpu()
        gpus = devices.accelerator_sizes()
        ranks = min(wanted or len(gpus), len(gpus)) or wanted or 1
        memory = min(gpus) if gpus else devices.memory(devices.kind()) / ranks
        found["train"] = Cluster(ranks, ranks, layouts.usable(recipe, memory))
    return found
