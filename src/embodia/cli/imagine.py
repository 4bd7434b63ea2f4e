from typing import Annotated

from typer import Argument, Option

from embodia.cli import shared


def command(
    policy: Annotated[str, Argument(help="A Cosmos3 checkpoint, a run for its last one, or a model.")],
    data: Annotated[str, Option(help="A data set, or for inverse_dynamics a folder of videos.")],
    out: Annotated[str, Option(help="The data set to make: a folder, or s3://BUCKET/FOLDER.")],
    mode: Annotated[
        str | None,
        Option(help="forward_dynamics, policy or inverse_dynamics; by default the first that is possible."),
    ] = None,
    limit: Annotated[int | None, Option(min=1, help="Write only N episodes, and score only N.")] = None,
    task: Annotated[str | None, Option(help="The instruction for episodes that have none.")] = None,
    seed: Annotated[int, Option(min=0, help="Of the noise.")] = 0,
    workers: Annotated[int | None, Option(min=1, help="At most N at once; by default one a GPU.")] = None,
    embodiment: Annotated[
        str | None, Option(help="Which of the policy's embodiments the data shows.")
    ] = None,
    card: Annotated[str | None, Option(help="The robot of a data set or model made elsewhere.")] = None,
    as_json: shared.Json = False,
) -> None:
    """Make episodes with Cosmos3 as a world model, and score it on held-out ones."""
    from embodia.platform.progress import say
    from embodia.stages.imagine.scoring import BASELINES
    from embodia.stages.imagine.stage import imagine

    result = imagine(
        policy,
        data,
        out,
        mode=mode,
        limit=limit,
        task=task,
        seed=seed,
        workers=workers,
        embodiment=embodiment,
        card=card,
    )
    summary = result.summary
    shared.say_rejections(summary["rejected"], "--json")
    for note in summary["notes"]:
        say(note)
    for row in summary["scores"]:
        if not row["of"].startswith("action."):
            say(
                f"The {row['of']} error is {row['error']:.3g}, against {row['baseline_error']:.3g} for "
                f"{BASELINES[row['baseline']]}. It is lower in {row['wins']} of {row['episodes']} episodes."
            )
    say(f"{summary['episodes']} episodes ({summary['mode']}) are in {result.out}. See {summary['report']}")
    if as_json:
        shared.print_json(summary)
