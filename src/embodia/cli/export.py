from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from embodia.cli import shared


def command(
    policy: Annotated[str, Argument(help="A checkpoint, or a run for its last one.")],
    out: Annotated[Path, Argument(help="The folder to make.")],
    to: Annotated[
        str | None,
        Option(
            metavar="diffusers|lerobot", help="The library that will load it; by default, the policy's own."
        ),
    ] = None,
    embodiment: Annotated[
        str | None, Option(help="Which of the checkpoint's embodiments, for LeRobot.")
    ] = None,
    as_json: shared.Json = False,
) -> None:
    """Write a checkpoint as a folder that diffusers or LeRobot loads."""
    from embodia.platform.progress import say
    from embodia.stages.export import export

    result = export(policy, out, to=to, embodiment=embodiment)
    say(f"{result.summary['checkpoint']} is in {result.out}, for {result.summary['to']}")
    if as_json:
        shared.print_json(result.summary)
