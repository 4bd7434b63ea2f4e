from typing import Annotated

from typer import Argument, Option

from embodia.cli import shared


def command(
    recipe: Annotated[str, Argument(help="A built-in recipe, such as tiny, or a YAML file.")],
    data: Annotated[list[str], Option(help="A data set; may be repeated.")],
    out: Annotated[str, Option(help="The run's folder.")],
    card: Annotated[str | None, Option(help="Describes the data sets that ingest did not make.")] = None,
    model: Annotated[str | None, Option(help="A diffusers folder, a hub name or a checkpoint.")] = None,
    steps: Annotated[int | None, Option(min=1, help="Optimizer steps.")] = None,
    save_every: Annotated[int | None, Option(min=1, help="Steps between checkpoints.")] = None,
    workers: Annotated[int | None, Option(min=1, help="Ranks. By default, one for each GPU, or one.")] = None,
    nodes: Annotated[int | None, Option(min=1, help="With --gpus-per-node, in place of --workers.")] = None,
    gpus_per_node: Annotated[int | None, Option(min=1, help="Ranks on each node.")] = None,
    assignments: shared.Set = None,
    as_json: shared.Json = False,
) -> None:
    """Fine-tune a policy on data sets."""
    from embodia.platform.progress import say
    from embodia.stages.train.stage import train

    overrides = shared.overrides(assignments, model=model, steps=steps, save_every=save_every)
    result = train(
        recipe,
        data,
        out,
        card=card,
        workers=workers,
        nodes=nodes,
        gpus_per_node=gpus_per_node,
        overrides=overrides,
    )
    if not result.summary:  # under torchrun, the first rank speaks for all
        return
    say(f"The checkpoint of step {result.summary['step']} is {result.summary['checkpoints'][-1]}")
    if as_json:
        shared.print_json(result.summary)
