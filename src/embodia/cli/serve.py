"""This module holds the command `embodia serve`."""

from typing import Annotated, Any

from typer import Argument, Option

from embodia import api
from embodia.cli import shared


def command(
    policy: Annotated[str, Argument(help=shared.POLICY_HELP)],
    host: Annotated[
        str,
        Option(
            help="The address to listen on. For other machines to connect, give 0.0.0.0, and set a key "
            "in the environment variable EMBODIA_API_KEY."
        ),
    ] = "127.0.0.1",
    port: Annotated[
        int, Option(min=0, max=65535, help="The port to listen on. With 0, a free one is taken.")
    ] = 8000,
    embodiment: shared.Embodiment = None,
    card: Annotated[str | None, Option(help=shared.POLICY_CARD_HELP)] = None,
    compile: shared.Compile = None,
    assignments: Annotated[shared.Assignments, shared.set_option(shared.INFERENCE_SETTING)] = None,
    as_json: shared.Json = False,
) -> None:
    """Serve a policy to robots over a websocket.

    A robot sends its pictures, state and instruction, and gets the next actions. The protocol is openpi's, so
    openpi's client works with it. The server prints the keys that it expects, and runs until Ctrl-C.
    """
    from embodia.platform.progress import say

    def ready(summary: dict[str, Any]) -> None:
        keys = ["prompt", *(f"observation/{camera}" for camera in summary["cameras"])]
        if summary["state"]:
            keys.append(f"observation/state ({summary['state']} values)")
        steps, action_dim = summary["actions"]
        say(f"Serving {summary['checkpoint']} at {summary['address']}. Ctrl-C stops it.")
        say(f"Send {', '.join(keys)}. A reply has {steps} actions of {action_dim} values.")
        if as_json:
            shared.print_json(summary)

    api.serve(
        policy,
        host=host,
        port=port,
        embodiment=embodiment,
        card=card,
        compile=compile,
        overrides=shared.overrides(assignments),
        ready=ready,
    )
