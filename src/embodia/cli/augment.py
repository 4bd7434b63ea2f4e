"""This module holds the command `embodia augment`."""

from typing import Annotated

from typer import Argument, Option

from embodia import api
from embodia.cli import completion, shared
from embodia.wording import counted


def command(
    dataset: shared.Dataset,
    out: Annotated[str, Argument(metavar="OUT", help=shared.NEW_DATASET_HELP)],
    mode: Annotated[
        str,
        Option(
            metavar="background|restyle",
            autocompletion=completion.one_of("background", "restyle"),
            help="What to change: background keeps the robot and the objects, and replaces the rest; restyle "
            "draws each video anew from its edges and a prompt.",
        ),
    ],
    model: Annotated[
        str | None,
        Option(
            metavar="MODEL",
            help="A folder or a name on the hub: Cosmos3 for restyle, or the SAM 2 that follows your clicks "
            "for background, which is facebook/sam2.1-hiera-large by default.",
        ),
    ] = None,
    copies: Annotated[
        int, Option(metavar="N", min=1, help="How many different copies of each episode to write.")
    ] = 1,
    limit: Annotated[
        int | None,
        Option(metavar="N", min=1, help="Copy only the first N episodes. A repeat without it adds the rest."),
    ] = None,
    seed: Annotated[
        int, Option(metavar="N", min=0, help="The random seed. Change it to get other pictures.")
    ] = 0,
    workers: Annotated[
        int | None,
        Option(
            metavar="N",
            min=1,
            help="How many episodes are worked on at once. By default, one for each GPU, or else one for "
            "each core if no model is needed.",
        ),
    ] = None,
    card: shared.DatasetCard = None,
    assignments: Annotated[
        shared.Assignments, shared.set_option("a key of the mode, as in pictures=my-backgrounds")
    ] = None,
    as_json: shared.Json = False,
) -> None:
    """Copy a data set with new backgrounds or restyled videos.

    Actions, states, timing and labels stay exactly the same. Train on the copies together with the originals.
    A page shows some episodes before and after.
    """
    from embodia.platform.progress import say

    summary = api.augment(
        dataset,
        out,
        mode=mode,
        model=model,
        copies=copies,
        limit=limit,
        seed=seed,
        workers=workers,
        card=card,
        overrides=shared.overrides(assignments),
    )
    shared.say_rejections(summary["rejected"], "--json")
    for note in summary["notes"]:
        say(note)
    written = counted("episode", summary["episodes"])
    say(f"Wrote {written} to {shared.absolute(out)}. See {summary['report']}")
    if as_json:
        shared.print_json(summary)
