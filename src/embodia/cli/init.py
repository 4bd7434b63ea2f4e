"""This module holds the command `embodia init`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument

from embodia import api
from embodia.cli import shared


def command(
    folder: Annotated[
        Path | None, Argument(metavar="FOLDER", help="The folder for the two files. By default, this one.")
    ] = None,
    as_json: shared.Json = False,
) -> None:
    """Write starter files for training on your own recordings.

    pipeline.yaml says where the recordings are and what to do with them, and recipe.yaml says how to train.
    Both are commented. Edit them, and then give the first to `embodia run`.
    """
    from embodia.platform.progress import say

    folder = folder or Path()
    files = api.init(folder)
    # The paths are printed as the user gave the folder, which may be relative.
    pipeline = folder.expanduser() / Path(files["pipeline"]).name
    recipe = folder.expanduser() / Path(files["recipe"]).name
    say(f"{pipeline} names the job, and {recipe} says how to train.")
    say("Set `source` in the first, then check it with:")
    say(f"  embodia run {shlex.quote(str(pipeline))} --dry-run")
    if as_json:
        shared.print_json(files)
