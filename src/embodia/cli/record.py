import signal
from typing import Annotated

from typer import Argument, Option

from embodia.cli import shared
from embodia.errors import InputError

_EPISODES = 100


def command(
    task: Annotated[str, Argument(metavar="SIMULATOR:TASK", help="For example, maniskill:PushCube-v1.")],
    out: Annotated[str, Argument(help="The folder for the recordings.")],
    episodes: Annotated[
        int | None,
        Option(
            min=1,
            help=f"How many successful episodes to keep: {_EPISODES}, or with --from "
            "each demonstration under each variation.",
        ),
    ] = None,
    seed: Annotated[
        int, Option(min=0, max=2**31, help="The first episode's seed; with --from, the variations' seed.")
    ] = 0,
    keyboard: Annotated[bool, Option("--keyboard", help="Drive the arm yourself, from a web page.")] = False,
    source: Annotated[
        str | None,
        Option("--from", metavar="SOURCE", help="Replay these demonstrations under the variations."),
    ] = None,
    as_json: shared.Json = False,
) -> None:
    """Record demonstrations in a simulator: scripted, by keyboard, or replayed."""
    from embodia.platform.progress import say

    if keyboard and source is not None:
        raise InputError("Give either --keyboard or --from, and not both.")
    if keyboard:
        from embodia.stages.record.keyboard import teleoperate

        signal.signal(signal.SIGTERM, signal.default_int_handler)
        result = teleoperate(task, out, episodes=episodes or _EPISODES, seed=seed)
    elif source is not None:
        from embodia.stages.record.replaying import replay

        result = replay(task, source, out, episodes=episodes, seed=seed)
        say("{episodes} of {tried} replays succeeded.".format(**result.summary))
    else:
        from embodia.stages.record.stage import record

        result = record(task, out, episodes=episodes or _EPISODES, seed=seed)
    say(f"{result.summary['episodes']} episodes are in {result.out}")
    if as_json:
        shared.print_json(result.summary)
