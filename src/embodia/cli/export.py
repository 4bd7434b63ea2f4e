"""This module holds the command `embodia export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from embodia import api
from embodia.cli import shared


def command(
    policy: Annotated[str, Argument(help="A checkpoint, or a training run for its last checkpoint.")],
    out: Annotated[Path, Argument(help="The new folder to write.")],
    to: Annotated[
        str | None,
        Option(
            metavar="LIBRARY",
            help="The library that will load the folder: diffusers or lerobot for Cosmos3, or one that a "
            "plug-in names. By default, the one that the model came from.",
        ),
    ] = None,
    embodiment: shared.Embodiment = None,
    assignments: Annotated[shared.Assignments, shared.set_option(shared.INFERENCE_SETTING)] = None,
    as_json: shared.Json = False,
) -> None:
    """Write a checkpoint in another library's format.

    A checkpoint holds only the trained tensors. The export is a whole model, which loads without Embodia.
    """
    from embodia.platform.progress import say

    summary = api.export(policy, out, to=to, embodiment=embodiment, overrides=shared.overrides(assignments))
    say(f"{summary['checkpoint']} is in {summary['out']}, for {summary['to']}")
    if as_json:
        shared.print_json(summary)
