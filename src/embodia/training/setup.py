"""This module fits a job to the ranks that have started, and builds their trainer."""

from dataclasses import replace

import torch
import torch.distributed as dist

from embodia.checkpoints import Checkpoint
from embodia.platform import compiling, devices
from embodia.training import out_of_memory
from embodia.training.data_mix import DataMix
from embodia.training.distributed.groups import find_cluster
from embodia.training.estimate import layouts
from embodia.training.job import TrainJob
from embodia.training.layout import Layout
from embodia.training.trainer import Trainer


def settle_compiling(job: TrainJob) -> TrainJob:
    """Return the job, changed to run eagerly if some rank cannot compile. Every rank calls it."""
    recipe = job.recipe
    if not recipe.compile:
        return job
    dtype = getattr(torch, recipe.precision)
    obstacles: list[str | None] = [None] * dist.get_world_size()
    dist.all_gather_object(obstacles, compiling.why_cannot_compile(devices.current(), dtype))
    if not any(obstacles):
        return job
    windows = [training for training, _ in job.windows(recipe.policy.window)]
    return replace(
        job,
        recipe=recipe.model_copy(update={"compile": False}),
        workload=recipe.policy.workload(job.spec, windows, dtype, False),  # eager code needs more memory
        compile_obstacle=next(filter(None, obstacles)),
    )


def choose_layout(job: TrainJob) -> Layout:
    """Plan for the ranks and the free memory that there are now. Every rank calls it."""
    cluster = find_cluster(job.recipe, devices.current(), job.per_node, out_of_memory.limit(job))
    return layouts.choose_fitting(job.recipe, job.workload, cluster)


def build_trainer(job: TrainJob, layout: Layout, resume: Checkpoint | None = None) -> Trainer:
    """Build the trainer that the job's recipe asks for: its objective, on its data mix."""
    policy = job.spec.build(getattr(torch, job.recipe.precision))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(job.recipe.seed)  # so that a critic starts alike on every rank
        objective = job.recipe.objective.build(policy)
    return Trainer(job, layout, objective, DataMix(job, layout, policy), resume)
