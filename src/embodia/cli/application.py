"""The `embodia` command. Each command imports its stage when it runs, so that --help is instant."""

import os
import signal
import sys

import typer

from embodia.cli import (
    doctor,
    evaluate,
    export,
    imagine,
    ingest,
    init,
    inspect,
    plan,
    record,
    run,
    serve,
    train,
    ui,
)
from embodia.errors import InputError, Unfinished

app = typer.Typer(
    help="From robot recordings to a fine-tuned, evaluated Cosmos3 policy.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("init")(init.command)
app.command("run")(run.command)
app.command("record")(record.command)
app.command("ingest")(ingest.command)
app.command("inspect")(inspect.command)
app.command("plan")(plan.command)
app.command("train")(train.command)
app.command("eval")(evaluate.command)
app.command("export")(export.command)
app.command("serve")(serve.command)
app.command("imagine")(imagine.command)
app.command("doctor")(doctor.command)
app.command("ui")(ui.command)


def main() -> None:
    from embodia.platform import cluster, progress, redaction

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
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # a second Ctrl-C must not leave Ray half stopped
        cluster.disconnect()
