import sys
from typing import Annotated, Any

from typer import Argument, Option

from embodia.cli import shared


def command(
    policy: Annotated[str, Argument(help="A checkpoint, a run for its last one, or a model.")],
    host: Annotated[str, Option(help="Any but loopback needs a key in EMBODIA_API_KEY.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    embodiment: Annotated[str | None, Option(help="Which of the policy's embodiments to drive.")] = None,
    card: Annotated[str | None, Option(help="The robot of a model that was trained elsewhere.")] = None,
    compile: shared.Compile = None,
    as_json: shared.Json = False,
) -> None:
    """Answer robots over openpi's websocket protocol."""
    from embodia.platform.progress import say
    from embodia.stages.serve import serve

    def ready(summary: dict[str, Any]) -> None:
        keys = ["prompt", *(f"observation/{camera}" for camera in summary["cameras"])]
        keys += [f"observation/state ({summary['state']} values)"] if summary["state"] else []
        say(f"Serving {summary['checkpoint']} at {summary['address']}. Ctrl-C stops it.")
        say("Send {}. A reply has {} actions of {} values.".format(", ".join(keys), *summary["actions"]))
        if as_json:
            shared.print_json(summary)
            sys.stdout.flush()

    serve(policy, host=host, port=port, card=card, embodiment=embodiment, ready=ready, compile=compile)
