import os
import sys
import webbrowser
from typing import Annotated

from typer import Option

from embodia.cli import shared


def command(
    port: Annotated[
        int | None, Option(min=0, max=65535, help="By default 5000, or any free one if that is taken.")
    ] = None,
    as_json: shared.Json = False,
) -> None:
    """Open MLflow on the runs, data sets and checkpoints that were recorded here."""
    from embodia.platform.progress import say
    from embodia.platform.redaction import public_address
    from embodia.platform.tracking import mlflow_store, mlflow_ui

    def ready(url: str) -> None:
        say(f"MLflow shows {mlflow_store.database()} until Ctrl-C: {url}")
        if as_json:
            shared.print_json({"url": url})
            sys.stdout.flush()
        elif sys.stderr.isatty() and {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys():
            webbrowser.open(url)

    if server := mlflow_store.server():
        say(f"The records are at {public_address(server)}. Unset MLFLOW_TRACKING_URI to see this machine's.")
        if as_json:
            shared.print_json({"url": public_address(server)})
    else:
        mlflow_ui.serve(port, ready)
