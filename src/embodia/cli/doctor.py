"""This module holds the command `embodia doctor`."""

from typing import Annotated, Any

from typer import Exit, Option

from embodia import api
from embodia.cli import shared


def command(
    model: Annotated[
        str | None,
        Option(
            metavar="MODEL",
            help="Check a model in place of the machine, by running Embodia's code and the original on its "
            "weights. Give a folder, a name on the Hugging Face hub, or a checkpoint for its base model.",
        ),
    ] = None,
    as_json: shared.Json = False,
) -> None:
    """Check that this machine can train, simulate and store.

    It tries the GPUs, the compiler, the renderer, video codecs, Ray, MLflow, storage and the simulators.
    Each failed check says how to mend it, and makes the command exit with status 1.
    """
    from embodia.platform.progress import say

    def report(check: dict[str, Any]) -> None:
        status = check["status"] if check["ok"] else "FAILED"
        say(f"{status:<8}{check['name']:<14}{check['detail']}")

    summary = api.doctor(model=model, report=report)
    if as_json:
        shared.print_json(summary)
    raise Exit(0 if all(check["ok"] for check in summary["checks"]) else 1)
