"""This module holds the command `embodia ui`."""

from typing import Annotated, Any

from embodia import api
from embodia.cli import shared


def command(
    port: Annotated[
        int | None,
        shared.port_option("The port of the page. By default, 5000, or any free one if that is taken."),
    ] = None,
    as_json: shared.Json = False,
) -> None:
    """Browse this machine's runs and curves in MLflow.

    The commands that make data, train or evaluate record their settings and metrics in MLflow. This one
    serves its page until Ctrl-C. The page opens on the training runs and their curves, and shows all runs
    when you clear its search box.
    """
    from embodia.platform.progress import say
    from embodia.platform.tracking import mlflow_store

    def ready(summary: dict[str, Any]) -> None:
        say(f"MLflow shows {mlflow_store.database()} until Ctrl-C: {summary['url']}")
        if as_json:
            shared.print_json(summary)
        else:
            shared.open_in_browser(summary["url"])

    summary = api.ui(port=port, ready=ready)
    if mlflow_store.server():
        say(f"The records are at {summary['url']}. Unset MLFLOW_TRACKING_URI to see this machine's.")
        if as_json:
            shared.print_json(summary)
