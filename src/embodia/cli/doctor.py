"""This module holds the command `embodia doctor`."""

from typing import Annotated, Any

from typer import Exit, Option

from embodia import api
from embodia.cli import shared


def command(
    model: Annotated[
        str | None,
        Option(
            help="Check this model's weights in place of the machine: a folder, a name on the Hugging "
            "Face hub, or a checkpoint for its base model. Our code is compared with the original on them."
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
