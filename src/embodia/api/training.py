"""This module offers the commands that plan, run and show training as functions."""

from collections.abc import Sequence

from embodia.api.arguments import (
    Callback,
    Location,
    Overrides,
    Summary,
    command,
    given,
    keys,
    require_positive,
    require_within,
    several,
    text,
)


@command
def plan(
    recipe: Location,
    data: Location | Sequence[Location] = (),
    *,
    card: Location | None = None,
    model: Location | None = None,
    nodes: int | None = None,
    gpus_per_node: int | None = None,
    gpu: str | None = None,
    gpu_memory: float | None = None,
    tflops: float | None = None,
    mfu: float | None = None,
    bandwidth: float | None = None,
    cores: int | None = None,
    rollout_gpus: int | None = None,
    episode_steps: int | None = None,
    overrides: Overrides = None,
) -> Summary:
    """Estimate the memory and time of a training job. `overrides` holds keys of the recipe.

    A job that does not fit raises no error: the result's `fits` is false, and `refusal` says why. Among the
    other fields are `nodes`, `gpus_per_node`, the `layout`, `peak_bytes_per_gpu`, `seconds_per_step` and
    `hours`.
    """
    from embodia.tools.plan import plan

    hardware = given(tflops=tflops, mfu=mfu, bandwidth=bandwidth, cores=cores)
    require_positive(nodes=nodes, gpus_per_node=gpus_per_node, gpu_memory=gpu_memory, **hardware)
    require_positive(rollout_gpus=rollout_gpus, episode_steps=episode_steps)
    require_within(0, 1, mfu=mfu)
    return plan(
        recipe,
        several(data),
        card=text(card),
        nodes=nodes,
        gpus_per_node=gpus_per_node,
        gpu=gpu,
        gpu_memory=gpu_memory,
        hardware=hardware,
        rollout_gpus=rollout_gpus,
        episode_steps=episode_steps,
        overrides=keys(overrides, model=model),
    )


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
    """Fine-tune a policy on one data set or several. `overrides` holds keys of the recipe.

    The result has the last `step`, the `loss` there, and the paths of the `checkpoints`, oldest first. Under
    torchrun, the result is empty on every rank but the first.
    """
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

    The result has the fields of `train`'s, the number of `episodes` that were played, and the success rates
    `success_before` and `success_after`.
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


@command
def ui(*, port: int | None = None, ready: Callback = None) -> Summary:
    """Serve MLflow's pages on this machine's records until Ctrl-C.

    `ready` is called with the result, which has the `url`, as soon as the pages can be opened. If the records
    go to an MLflow server, that server's `url` is returned at once.
    """
    from embodia.platform.redaction import public_address
    from embodia.platform.tracking import mlflow_store, mlflow_ui

    require_within(0, 65535, port=port)
    server = mlflow_store.server()
    if server:
        return {"url": public_address(server)}
    summary: Summary = {}

    def announce(url: str) -> None:
        summary["url"] = url
        if ready:
            ready(summary)

    mlflow_ui.serve(port, announce)
    return summary
