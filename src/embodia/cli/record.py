"""This module holds the command `embodia record`."""

import signal
from typing import Annotated

from typer import Argument, Option

from embodia import api
from embodia.cli import shared
from embodia.wording import counted


def command(
    task: Annotated[
        str,
        Argument(metavar="SIMULATOR:TASK", help="The simulator and its task, such as maniskill:PushCube-v1."),
    ],
    out: Annotated[str, Argument(metavar="OUT", help="The folder for the new recordings.")],
    episodes: Annotated[
        int | None,
        Option(
            metavar="N",
            min=1,
            help="How many successful episodes to keep. By default, 100. With --from, the default is to "
            "try each demonstration once under each variation.",
        ),
    ] = None,
    seed: Annotated[
        int,
        Option(
            metavar="N",
            min=0,
            max=2**31,
            help="The first episode's seed. With --from, the seed that draws the variations.",
        ),
    ] = 0,
    keyboard: Annotated[
        bool, Option("--keyboard", help="Drive the arm yourself, with the keyboard, from a local web page.")
    ] = False,
    source: Annotated[
        str | None,
        Option(
            "--from",
            metavar="SOURCE",
            help="Replay the demonstrations in these recordings, or this data set, under the simulator's "
            "variations, such as other lighting and camera poses.",
        ),
    ] = None,
    assignments: Annotated[
        shared.Assignments, shared.set_option("an option of the simulator, as in simulator.steps=100")
    ] = None,
    as_json: shared.Json = False,
) -> None:
    """Record demonstrations in a simulator.

    By default, the task's scripted expert makes them. Convert them with `embodia ingest` to train on them.
    """
    from embodia.platform.progress import say

    if keyboard:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it says what was kept
    summary = api.record(
        task,
        out,
        episodes=episodes,
        seed=seed,
        keyboard=keyboard,
        source=source,
        overrides=shared.overrides(assignments),
    )
    if source is not None:
        say(f"{summary['episodes']} of {counted('replay', summary['tried'])} succeeded.")
    verb = "is" if summary["episodes"] == 1 else "are"
    say(f"{counted('episode', summary['episodes'])} {verb} in {shared.absolute(out)}")
    if as_json:
        shared.print_json(summary)
