"""This module holds the command `embodia augment`."""

from typing import Annotated

from typer import Argument, Option

from embodia import api
from embodia.cli import shared


def command(
    dataset: Annotated[str, Argument(help=shared.DATASET_HELP)],
    out: Annotated[
        str, Argument(help="Where the new data set goes: a new folder, on a disk or at s3:// or gs://.")
    ],
    mode: Annotated[
        str,
        Option(
            help="What to change: background keeps the robot and the objects, and replaces the rest; restyle "
            "draws each video anew from its edges and a prompt."
        ),
    ],
    model: Annotated[
        str | None,
        Option(
            help="A folder or a name on the hub: Cosmos3 for restyle, or the SAM 2 that follows your clicks "
            "for background, which is facebook/sam2.1-hiera-large by default."
        ),
    ] = None,
    copies: Annotated[int, Option(min=1, help="How many different copies of each episode to write.")] = 1,
    limit: Annotated[
        int | None, Option(min=1, help="Copy only the first episodes. A repeat without it adds the rest.")
    ] = None,
    seed: Annotated[int, Option(min=0, help="Random seed. Change it to get other pictures.")] = 0,
    workers: Annotated[
        int | None,
        Option(
            min=1,
            help="How many episodes are worked on at once. By default, one for each GPU, or else one for "
            "each core if no model is needed.",
        ),
    ] = None,
    card: shared.DatasetCard = None,
    assignments: Annotated[
        shared.Assignments, shared.set_option("a setting of the mode, as in pictures=my-backgrounds")
    ] = None,
    as_json: shared.Json = False,
) -> None:
    """Copy a data set with other pictures.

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
    written = shared.counted("episode", summary["episodes"])
    say(f"Wrote {written} to {shared.absolute(out)}. See {summary['report']}")
    if as_json:
        shared.print_json(summary)
