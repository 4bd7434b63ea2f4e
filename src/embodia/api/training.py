"""This module offers the two stages that train as functions."""

from collections.abc import Sequence

from embodia.api.arguments import Location, Overrides, Summary, command, keys, require_positive, several, text


@command
def train(
    recipe: Location,
    data: Location | Sequence[Location],
    out: Location,
    *,
    card: Location | None = None,
    model: Location | None = None,
    steps: int | None = None,
    save_every: int | None = None,
    workers: int | None = None,
    nodes: int | None = None,
    gpus_per_node: int | None = None,
    overrides: Overrides = None,
) -> Summary:
    """Fine-tune a policy on data sets. Under torchrun, only the first rank gets a summary."""
    from embodia.stages.train import Train
    from embodia.training import recipe_kind

    require_positive(workers=workers, nodes=nodes, gpus_per_node=gpus_per_node)
    recipe_kind.require_imitation(recipe, keys(overrides))
    stage = Train(
        recipe,
        several(data),
        card=text(card),
        workers=workers,
        nodes=nodes,
        gpus_per_node=gpus_per_node,
        overrides=keys(overrides, model=model, steps=steps, save_every=save_every),
    )
    return stage.run(out).summary


@command
def reinforce(
    recipe: Location,
    model: Location,
    suite: Location,
    out: Location,
    *,
    steps: int | None = None,
    save_every: int | None = None,
    workers: int | None = None,
    nodes: int | None = None,
    gpus_per_node: int | None = None,
    rollout_workers: int | None = None,
    rollout_gpus: int | None = None,
    embodiment: str | None = None,
    card: Location | None = None,
    overrides: Overrides = None,
) -> Summary:
    """Improve a trained policy by reinforcement learning in the simulators of a suite.

    `overrides` holds keys of the recipe, and keys of the suite as `suite.KEY`.
    """
    from embodia.platform.config.settings import split_section
    from embodia.stages.reinforce import Reinforce
    from embodia.training import recipe_kind

    require_positive(workers=workers, nodes=nodes, gpus_per_node=gpus_per_node)
    require_positive(rollout_gpus=rollout_gpus)
    if rollout_workers:  # with 0, the first rank plays the episodes itself
        require_positive(rollout_workers=rollout_workers)
    for_suite, for_recipe = split_section("suite", keys(overrides, steps=steps, save_every=save_every))
    recipe_kind.require_reinforcement(recipe, for_recipe)
    stage = Reinforce(
        recipe,
        model,
        suite,
        card=text(card),
        embodiment=embodiment,
        workers=workers,
        rollout_workers=rollout_workers,
        rollout_gpus=rollout_gpus,
        nodes=nodes,
        gpus_per_node=gpus_per_node,
        overrides=for_recipe,
        suite_overrides=for_suite,
    )
    return stage.run(out).summary
