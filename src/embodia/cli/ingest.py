"""This module holds the command `embodia ingest`."""

from typing import Annotated

from typer import Argument, Option

from embodia import api
from embodia.cli import shared
from embodia.wording import counted


def command(
    source: Annotated[
        str,
        Argument(
            metavar="SOURCE",
            help="The recordings: a folder or file, a URL such as s3:// or gs://, or a data set's "
            "name on the Hugging Face hub.",
        ),
    ],
    out: Annotated[str, Argument(metavar="OUT", help=shared.NEW_DATASET_HELP)],
    card: shared.SourceCard = None,
    task: shared.MissingTask = None,
    fps: Annotated[
        float | None,
        Option(metavar="N", min=0.01, help="The recordings' frames per second, in place of the card's."),
    ] = None,
    limit: Annotated[
        int | None, Option(metavar="N", min=1, help="Convert only the first N episodes.")
    ] = None,
    strict: Annotated[
        bool,
        Option(
            "--strict", help="Stop at an episode that cannot be used. By default, it is set aside and named."
        ),
    ] = False,
    append: Annotated[
        bool, Option("--append", help="Add these episodes to a data set that was made from other recordings.")
    ] = False,
    workers: Annotated[
        int | None,
        Option(
            metavar="N", min=1, help="How many episodes are converted at once. By default, one for each core."
        ),
    ] = None,
    assignments: Annotated[
        shared.Assignments, shared.set_option("a key of the card, as in pictures.colour=bgr")
    ] = None,
    as_json: shared.Json = False,
) -> None:
    """Convert robot recordings into a data set to train on.

    It reads ALOHA, ROS bags, LeRobot, RLDS, robomimic, tables with videos and more, and writes LeRobot v3.
    The recordings are never changed. A repeat converts only episodes that are new or have changed,
    mends damaged files, and applies a card that changes only the description.
    """
    from embodia.platform.progress import say

    summary = api.ingest(
        source,
        out,
        card=card,
        task=task,
        fps=fps,
        limit=limit,
        strict=strict,
        append=append,
        workers=workers,
        overrides=shared.overrides(assignments),
    )
    for note in summary["notes"]:
        say(note)
    if summary["worst_skew"] is not None:
        milliseconds = summary["worst_skew"] * 1000
        say(f"The worst skew between a frame and a stream's nearest sample is {milliseconds:.1f} ms.")
    if summary["findings"]:
        counts = ", ".join(f"{name} in {count}" for name, count in summary["findings"].items())
        say(f"Findings, by episodes: {counts}. `embodia inspect` shows them.")
    shared.say_rejections(summary["rejected"], "meta/embodia.json")
    sizes = f"{counted('episode', summary['episodes'])} and {counted('frame', summary['frames'])}"
    say(f"{sizes} are in {shared.absolute(out)}")
    if as_json:
        shared.print_json(summary)
