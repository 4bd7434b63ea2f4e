"""This module assembles the `embodia` command, and turns errors into messages and exit statuses."""

import os
import sys
from typing import Annotated

import typer

from embodia.cli import (
    augment,
    doctor,
    drive,
    edit,
    evaluate,
    export,
    imagine,
    ingest,
    init,
    inspect,
    plan,
    record,
    reinforce,
    run,
    serve,
    train,
    ui,
    view,
)
from embodia.errors import InputError, Unfinished
from embodia.version import __version__

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"embodia {__version__}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    context: typer.Context,
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit."),
    ] = False,
) -> None:
    """Fine-tune robot policies on your recordings, evaluate them, and serve them to a robot.

    To see it work, try `embodia run demo`. To start on your own recordings, try `embodia init`. A command
    that was interrupted goes on where it stopped when you give it again.
    """
    from embodia.platform import processes

    if context.invoked_subcommand not in (
        "ui",
        "view",
    ):  # they may start the user's browser, which must outlive them
        context.with_resource(processes.ending_with_this_process())


app.command("init")(init.command)
app.command("run")(run.command)
app.command("record")(record.command)
app.command("ingest")(ingest.command)
app.command("inspect")(inspect.command)
app.command("view")(view.command)
app.command("edit")(edit.command)
app.command("plan")(plan.command)
app.command("train")(train.command)
app.command("reinforce")(reinforce.command)
app.command("eval")(evaluate.command)
app.command("export")(export.command)
app.command("serve")(serve.command)
app.command("drive")(drive.command)
app.command("imagine")(imagine.command)
app.command("augment")(augment.command)
app.command("doctor")(doctor.command)
app.command("ui")(ui.command)


def main() -> None:
    """Run the command line. Bad input exits with status 2, and work that faults left unfinished with 1."""
    from embodia.platform import progress, redaction

    redaction.guard_stderr()
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        app(prog_name="embodia")
    except InputError as error:
        progress.say(f"error: {error}")
        sys.exit(2)
    except Unfinished as error:
        progress.say(f"error: {error}")
        sys.exit(1)
