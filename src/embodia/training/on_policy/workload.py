"""This module estimates what a rank needs in order to learn from decisions, with any critic and anchor."""

from dataclasses import astuple, replace

from embodia.embodiment import Embodiment
from embodia.policies import PolicySpec
from embodia.policies.workload import TRAINING_PER_FORWARD_FLOPS, DecisionCost, ReinforceWorkload, SampleCost
from embodia.training.recipe import Recipe
from embodia.training.reinforcement.config import ReinforcementSettings


def estimate(
    recipe: Recipe, objective: ReinforcementSettings, model: str | PolicySpec, embodiment: Embodiment
) -> ReinforceWorkload:
    """Estimate what improving a policy for one robot costs. This loads no weights."""
    import torch

    from embodia.training.reinforcement.critic import Critic

    dtype = getattr(torch, recipe.precision)
    imitation = recipe.policy.workload(model, embodiment, dtype, recipe.compile)
    [window] = imitation.samples
    decision = recipe.policy.decision_cost(model, embodiment, dtype, recipe.compile) or _like_a_window(window)
    sample = _together(decision.sample, window) if objective.anchor == "demonstrations" else decision.sample
    critic_parameters = 0
    if objective.has_critic:
        with torch.device("meta"):
            critic_parameters = sum(weight.numel() for weight in Critic(decision.feature_size).parameters())
    return ReinforceWorkload(
        **vars(replace(imitation, samples=(sample,))),
        decision=decision,
        critic_parameters=critic_parameters,
        keeps_starting_weights=objective.anchor == "policy",
    )


def _like_a_window(window: SampleCost) -> DecisionCost:
    """Guess a decision's cost from that of imitation, for a plug-in that does not estimate it."""
    return DecisionCost(
        sample=replace(window, recorded_pixels=0),
        acting_flops=window.flops / TRAINING_PER_FORWARD_FLOPS + window.other_flops,
        stored=window.loaded,
        steps=1,
        feature_size=1,
    )


def _together(decision: SampleCost, window: SampleCost) -> SampleCost:
    """Return the cost of a decision and a demonstration that share a backward pass."""
    sums = SampleCost(*(a + b for a, b in zip(astuple(decision), astuple(window), strict=True)))
    return replace(sums, encoded_together=window.encoded_together, caches_pictures=window.caches_pictures)
