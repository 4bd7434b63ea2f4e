"""This module fits a job to the ranks that have started, and builds their trainer."""

from contextlib import ExitStack, closing
from dataclasses import replace
from typing import cast

import torch

from embodia.checkpoints import Checkpoint
from embodia.platform import compiling, devices
from embodia.platform.cluster.ranks import from_all_ranks
from embodia.training import out_of_memory
from embodia.training.data_mix import DataMix
from embodia.training.distributed.groups import find_cluster
from embodia.training.estimate import layouts
from embodia.training.job import TrainJob
from embodia.training.layout import Layout
from embodia.training.objective import Objective
from embodia.training.on_policy.job import ReinforceJob
from embodia.training.on_policy.rounds import Rollouts
from embodia.training.on_policy.trainer import OnPolicyTrainer
from embodia.training.planning.source import QuestionMix
from embodia.training.planning.trainer import PlannerTrainer
from embodia.training.reinforcement.objective import Reinforcement
from embodia.training.trainer import Trainer


def settle_compiling(job: TrainJob) -> TrainJob:
    """Return the job, changed to run eagerly if some rank cannot compile. Every rank calls it."""
    recipe = job.recipe
    if not recipe.compile:
        return job
    dtype = getattr(torch, recipe.precision)
    obstacles = from_all_ranks(compiling.why_cannot_compile(devices.current(), dtype))
    if not any(obstacles):
        return job
    eager = recipe.model_copy(update={"compile": False})
    return replace(
        job,
        recipe=eager,
        workload=job.workload_of(eager),  # eager code needs more memory
        compile_obstacle=next(filter(None, obstacles)),
    )


def choose_layout(job: TrainJob) -> Layout:
    """Plan for the ranks and the free memory that there are now. Every rank calls it."""
    limit = out_of_memory.limit(job)
    cluster = find_cluster(job.recipe, devices.current(), job.per_node, limit, job.reserved_gpu_bytes)
    return layouts.choose_fitting(job.recipe, job.workload, cluster)


def build_trainer(job: TrainJob, layout: Layout, resume: Checkpoint | None = None) -> Trainer:
    """Build the trainer that the job's recipe asks for: its objective, on its data mix or on rollouts."""
    if not isinstance(job, ReinforceJob):
        objective = _build_objective(job)
        if job.recipe.trains_planner:
            return PlannerTrainer(job, layout, objective, QuestionMix(job, layout, objective.policy), resume)
        return Trainer(job, layout, objective, DataMix(job, layout, objective.policy), resume)
    with ExitStack() as on_error:
        rollouts = on_error.enter_context(closing(Rollouts(job)))  # the workers start while the model loads
        trainer = OnPolicyTrainer(job, layout, cast(Reinforcement, _build_objective(job)), rollouts, resume)
        on_error.pop_all()
    return trainer


def _build_objective(job: TrainJob) -> Objective:
    policy = job.spec.build(getattr(torch, job.recipe.precision))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(job.recipe.seed)  # so that a critic starts alike on every rank
        return job.recipe.objective.build(policy)
