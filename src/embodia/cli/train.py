"""This module holds the command `embodia train`."""

from typing import Annotated, Any

from typer import Option

from embodia import api
from embodia.cli import shared


def command(
    recipe: shared.Recipe,
    data: Annotated[
        list[str],
        Option(
            metavar="DATASET",
            help="A data set to train on, such as `embodia ingest` makes. Repeat the flag to mix several.",
        ),
    ],
    out: shared.RunFolder,
    card: shared.DatasetCard = None,
    model: shared.Model = None,
    steps: shared.Steps = None,
    save_every: shared.SaveEvery = None,
    workers: Annotated[
        int | None,
        Option(
            metavar="N",
            min=1,
            help="How many processes train together. By default, one for each GPU, or one on a CPU.",
        ),
    ] = None,
    nodes: shared.Nodes = None,
    gpus_per_node: shared.GpusPerNode = None,
    assignments: Annotated[
        shared.Assignments, shared.set_option("a key of the recipe, as in optimizer.lr=1e-4")
    ] = None,
    as_json: shared.Json = False,
) -> None:
    """Fine-tune a policy, or a planner, on data sets.

    It trains on this machine, on the Ray cluster at RAY_ADDRESS, or under torchrun. Repeat the command to
    resume from the last checkpoint, or raise --steps to go further. The recipe `planner` trains a
    vision-language model that names subtasks.
    """
    from embodia.platform.progress import say

    summary = api.train(
        recipe,
        data,
        out,
        card=card,
        model=model,
        steps=steps,
        save_every=save_every,
        workers=workers,
        nodes=nodes,
        gpus_per_node=gpus_per_node,
        overrides=shared.overrides(assignments),
    )
    if not summary:  # under torchrun, only the first rank gets a summary to print
        return
    if "accuracy" in summary:
        say(_accuracy(summary))
    say(f"The checkpoint of step {summary['step']} is {summary['checkpoints'][-1]}")
    if as_json:
        shared.print_json(summary)


def _accuracy(summary: dict[str, Any]) -> str:
    text = (
        "The planner answers {accuracy:.0%} of {held_out_questions:,} held-out questions rightly, and the "
        "untuned model {untuned_accuracy:.0%}."
    )
    if "accuracy_at_changes" in summary:
        text += " At changes of subtask: {accuracy_at_changes:.0%} and {untuned_accuracy_at_changes:.0%}."
    return text.format(**summary)
