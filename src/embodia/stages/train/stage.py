"""The train stage: it checks the job, settles what the ranks are told, and starts them."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist

from embodia import checkpoints
from embodia.checkpoints import resuming
from embodia.datasets.card import load_card
from embodia.datasets.dataset import Dataset
from embodia.errors import InputError
from embodia.lineage import records
from embodia.platform import cluster, drivers, progress, tracking
from embodia.platform.cluster import ranks, termination
from embodia.platform.config import settings
from embodia.platform.storage.files import Journal, location
from embodia.platform.storage.output import StageResult, claim
from embodia.stages.train import launching
from embodia.tools.plan import starting_point, training_windows, workload
from embodia.training import loop
from embodia.training.estimate import layouts
from embodia.training.job import METRICS, TrainJob
from embodia.training.recipe import Recipe


def train(
    recipe_name: str | Path,
    data: Sequence[str | Path | Dataset],
    out: str | Path,
    *,
    card: str | None = None,
    workers: int | None = None,
    nodes: int | None = None,
    gpus_per_node: int | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> StageResult:
    if (nodes is None) != (gpus_per_node is None) or (nodes and workers):
        raise InputError("Give either --workers, or both --nodes and --gpus-per-node.")
    workers = nodes * gpus_per_node if nodes and gpus_per_node else workers
    stage = partial(_train, recipe_name, data, out, card, overrides)
    if not ranks.under_torchrun():
        if cluster.is_private():  # elsewhere, each rank checks its own machine
            drivers.refuse_unusable_gpu()
        if ranks.is_one_local_rank(workers):
            if workers and workers > 1:
                progress.say(
                    f"There is only one GPU for {workers} workers, so one trains. The result is the same."
                )
            return stage(1, launching.in_this_process)
        return stage(workers, partial(launching.with_ray, workers=workers, per_node=gpus_per_node))
    if workers not in (None, started := int(os.environ["WORLD_SIZE"])):
        raise InputError(f"torchrun started {started} ranks, not {workers}. Leave their number to it.")
    ranks.join_torchrun()
    with termination.deferred():
        if dist.get_rank() == 0:
            result = stage(started, launching.as_first_rank)
            launching.hand_out(None)
        else:
            result = StageResult(location(out), reused=False)
            while job := launching.hand_out(None):
                loop.train(job)
    dist.destroy_process_group()
    return result


def _train(
    recipe_name: str | Path,
    data: Sequence[str | Path | Dataset],
    out: str | Path,
    card: str | None,
    overrides: Mapping[str, Any] | None,
    workers: int | None,
    launch: Callable[[TrainJob, tracking.Run], None],
) -> StageResult:
    asked_at = time.time()
    recipe = settings.load("recipe", recipe_name, Recipe, overrides)
    described = load_card(card) if card else None
    datasets = [one if isinstance(one, Dataset) else Dataset(one, described) for one in data]
    request = recipe.essentials() | {"data fingerprints": [dataset.fingerprint for dataset in datasets]}
    with claim(out, "train", request, work=checkpoints.FOLDER) as out:
        reused = any(last.step >= recipe.steps and last.seems_intact for last in resuming.readable(out)[-1:])
        if not reused:
            job = replace(plan_job(recipe, datasets, out, str(recipe_name)), asked_at=asked_at)
            if workers:
                layouts.check(recipe, job.workload, workers)
            parameters = recipe.model_dump(mode="json") | {
                "recipe": recipe_name,
                "datasets": job.data,
                "out": out,
            }
            with tracking.run("train", parameters) as run, records.registering(run, out):
                records.log_data(run, job.lineage.data, "training")
                launch(job, run)
        saved = resuming.readable(out)
        losses = {row["step"]: row["loss"] for row in Journal(out / METRICS).unread()}
        step, paths = saved[-1].step, [str(checkpoint.path) for checkpoint in saved]
        return StageResult(out, reused, {"step": step, "loss": losses.get(step), "checkpoints": paths})


def plan_job(recipe: Recipe, datasets: Sequence[Dataset], out: Path, name: str = "recipe") -> TrainJob:
    """Whatever can be refused before a rank starts is refused here."""
    training = training_windows(recipe, datasets)
    if saved := resuming.readable(out):
        speed = recipe.policy.model_dump(mode="json", include=set(recipe.policy.SPEED_KEYS))
        spec = saved[-1].spec.model_copy(update={"settings": saved[-1].spec.settings | speed})
    else:
        spec = recipe.policy.define(starting_point(recipe), training, out)
    work = workload(recipe, spec, training)
    record = records.of_training(name, recipe, datasets, out, saved[-1].manifest.training if saved else None)
    roots, cards = tuple(one.root for one in datasets), tuple(one.card for one in datasets)
    return TrainJob(recipe, spec, work, roots, cards, record, out, time.time())
