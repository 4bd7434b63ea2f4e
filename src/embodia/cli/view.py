"""This module holds the command `embodia view`."""

from typing import Annotated, Any

from embodia import api
from embodia.cli import shared
from embodia.wording import counted


def command(
    dataset: shared.Dataset,
    port: Annotated[
        int | None,
        shared.port_option("The port of the page. By default, 8770, or any free one if that is taken."),
    ] = None,
    card: shared.DatasetCard = None,
    as_json: shared.Json = False,
) -> None:
    """Watch and edit a data set's episodes in the browser.

    The page is served to this machine alone, until Ctrl-C. Each edit is saved as it is made.
    """
    from embodia.platform.progress import say

    def ready(summary: dict[str, Any]) -> None:
        port = summary["port"]
        say(f"Open {summary['url']} to see {counted('episode', summary['episodes'])}. Ctrl-C ends the page.")
        say(f"From another machine, first run there: ssh -N -L {port}:127.0.0.1:{port} THIS_HOST")
        if as_json:
            shared.print_json(summary)
        else:
            shared.open_in_browser(summary["url"])

    api.view(dataset, port=port, card=card, ready=ready)
