import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument

from embodia.cli import shared


def command(
    folder: Annotated[Path, Argument(help="Where the two files go.")] = Path(),
    as_json: shared.Json = False,
) -> None:
    """Write a commented pipeline and recipe for your own recordings."""
    from embodia.platform.progress import say
    from embodia.tools.init import init

    files = init(folder)
    say(f"{files['pipeline']} names the job, and {files['recipe']} says how to train.")
    say("Set `source` in the first, then check it with:")
    say(f"  embodia run {shlex.quote(str(files['pipeline']))} --dry-run")
    if as_json:
        shared.print_json({kind: path.absolute() for kind, path in files.items()})
