"""This module divides a cluster's GPUs between the ranks and the rollout workers."""

from typing import NamedTuple

from embodia.errors import InputError
from embodia.policies.workload import Workload
from embodia.training.estimate.memory import GIB
from embodia.training.recipe import Recipe

_BESIDES_WEIGHTS = 4 * GIB  # a guess at the workers' contexts, renderers and activations


class Division(NamedTuple):
    """A division gives the number of ranks, if it is settled, and the GPUs of the rollout workers."""

    ranks: int | None
    rollout_gpus: int = 0
    shared: bool = False  # whether the only rank and the workers use one GPU


def divide(gpus: int, ranks: int | None, rollout_gpus: int | None, private: bool) -> Division:
    """Divide `gpus`, by default in halves. A cluster that is not `private` may grow to what is asked for."""
    if ranks and rollout_gpus and not private:
        return Division(ranks, rollout_gpus)
    if not gpus:
        if rollout_gpus:
            raise InputError("There is no GPU for the rollout workers. Leave out --rollout-gpus.")
        return Division(ranks)
    if gpus == 1 and private:
        return Division(ranks, rollout_gpus=1, shared=True)
    rollout_gpus = rollout_gpus or (gpus - ranks if ranks else gpus // 2)
    ranks = ranks or gpus - rollout_gpus
    if min(ranks, rollout_gpus) < 1 or ranks + rollout_gpus > gpus:
        raise InputError(
            f"The ranks and the rollout workers each need GPUs of their own, and there are {gpus} in all. "
            "Ask for fewer, or give --rollout-workers 0, with which the first rank plays the episodes itself."
        )
    return Division(ranks, rollout_gpus)


def bytes_for_rollouts(recipe: Recipe, workload: Workload) -> int:
    """Estimate the memory that a rank must leave free on a GPU on which episodes are played too."""
    return int(workload.total_parameters * recipe.compute_bytes + _BESIDES_WEIGHTS)
