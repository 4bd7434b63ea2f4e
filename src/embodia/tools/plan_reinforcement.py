"""This module estimates what `plan` adds for reinforcement learning: the rollout workers, and a round."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from embodia.arithmetic import ceil_div
from embodia.checkpoints.policy_ref import PlannedPolicy
from embodia.checkpoints.resolve import local_path, resolve_stored, starting_point
from embodia.datasets.card import load_card
from embodia.errors import InputError
from embodia.platform.config import settings
from embodia.policies.workload import TRAINING_PER_FORWARD_FLOPS, ReinforceWorkload
from embodia.rollout.workers import SIMULATORS_PER_GPU
from embodia.training import recipe_kind
from embodia.training.estimate import speed
from embodia.training.on_policy import minibatches
from embodia.training.on_policy.recipe import ReinforceRecipe, load_recipe
from embodia.training.recipe import Recipe

_WEIGHT_VERSIONS = 3  # that a node may hold at once: of two rounds, and of an evaluation
_SECONDS_PER_HOUR = 3600


def load(
    name: str | Path, overrides: Mapping[str, Any], card: str | None
) -> tuple[ReinforceRecipe, ReinforceWorkload, str | None]:
    """Return the recipe, its workload, and the card that stands in for a policy which is not there yet."""
    keys = recipe_kind.written_keys(name, overrides)
    model = keys.get("model")
    path = local_path(str(model)) if model else None
    if path and path.exists():
        start = resolve_stored(str(model), card=card)
        recipe = load_recipe(name, overrides, start)
        workloads = [recipe.workload(start.spec, embodiment) for embodiment in start.embodiments.values()]
        return recipe, max(workloads, key=lambda workload: workload.samples[0].flops), None

    if not keys.get("plan_recipe"):
        missing = f"{model} is not on this machine" if model else f"The recipe {name} names no policy"
        raise InputError(
            f"{missing}. Give the policy to improve with --model, or the recipe that will train it with "
            "--set plan_recipe=RECIPE."
        )
    imitation = settings.load("recipe", str(keys["plan_recipe"]), Recipe)
    planned = PlannedPolicy(str(model or imitation.model), imitation.policy, {})
    recipe = load_recipe(
        name, {"precision": keys.get("precision", imitation.precision), **overrides}, planned
    )
    assumed_card = card or keys.get("plan_card") or imitation.plan_card
    workload = recipe.workload(
        starting_point(recipe.model, recipe.policy), load_card(assumed_card).embodiment
    )
    return recipe, workload, assumed_card


def rounds(
    recipe: ReinforceRecipe,
    work: ReinforceWorkload,
    hardware: speed.Hardware,
    *,
    ranks: int,
    seconds_per_step: float,
    rollout_gpus: int,
    episode_steps: int,
) -> dict[str, Any]:
    """Estimate a round and the whole run. With no `rollout_gpus`, episodes are played on the only rank's."""
    decisions = recipe.rollout.episodes * ceil_div(episode_steps, work.decision.steps)
    steps = minibatches.step_count(decisions, recipe.batch, recipe.objective.epochs)
    flops_per_second = hardware.tflops * 1e12 * hardware.mfu
    # Before it learns, a rank computes its decisions' means once without gradients, and again for an anchor.
    passes = 2 if work.keeps_starting_weights else 1
    assessing_flops = passes * decisions * work.decision.sample.flops / TRAINING_PER_FORWARD_FLOPS
    learning = steps * seconds_per_step + assessing_flops / ranks / flops_per_second
    playing_gpus = max(rollout_gpus, 1)
    acting = decisions * work.decision.acting_flops / playing_gpus / flops_per_second
    seconds = max(learning, acting) if recipe.rollout.overlap and rollout_gpus else learning + acting
    rounds_in_flight = 2 if recipe.rollout.overlap else 1
    round_bytes = decisions * work.decision.stored
    weight_bytes = work.trained.whole.count().trained * recipe.compute_bytes
    count = ceil_div(recipe.steps, steps)
    return {
        "hours": count * seconds / _SECONDS_PER_HOUR,
        "critic_parameters": work.critic_parameters,
        "rollout": {
            "gpus": rollout_gpus,
            "workers": SIMULATORS_PER_GPU * playing_gpus,
            "object_store_bytes": rounds_in_flight * round_bytes + _WEIGHT_VERSIONS * weight_bytes,
        },
        "round": {
            "count": count,
            "episodes": recipe.rollout.episodes,
            "episode_steps": episode_steps,
            "decisions": decisions,
            "steps": steps,
            "bytes": round_bytes,
            "bytes_per_rank": ceil_div(round_bytes, ranks),
            "weight_bytes": weight_bytes,
            "acting_seconds": acting,
            "learning_seconds": learning,
        },
    }
