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
    help_pages,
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

_STEPS = {
    "Get started": {"doctor": doctor, "init": init, "run": run},
    "Collect and curate data": {
        "ingest": ingest,
        "inspect": inspect,
        "view": view,
        "edit": edit,
        "record": record,
        "augment": augment,
        "imagine": imagine,
    },
    "Train": {"plan": plan, "train": train, "reinforce": reinforce, "ui": ui},
    "Evaluate": {"eval": evaluate},
    "Deploy": {"drive": drive, "serve": serve, "export": export},
}
_OPEN_A_BROWSER = ("ui", "view")

app = typer.Typer(
    cls=help_pages.Workflow,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"max_content_width": 110},
)


def _print_version(context: typer.Context, asked: bool) -> None:
    if asked and not context.resilient_parsing:  # the shell's completion parses the flags too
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

    To see it work, try `embodia run demo`. To start on your own recordings, try `embodia init`. Repeat a
    command that was interrupted, and it resumes. `embodia COMMAND --help` explains each command.
    """
    from embodia.platform import processes

    if context.invoked_subcommand not in _OPEN_A_BROWSER:  # the user's browser must outlive the command
        context.with_resource(processes.ending_with_this_process())


def _add_commands() -> None:
    for step, modules in _STEPS.items():
        for name, module in modules.items():
            summary = (module.command.__doc__ or "").partition("\n")[0]
            register = app.command(name, cls=help_pages.Command, short_help=summary, rich_help_panel=step)
            register(module.command)


_add_commands()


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
