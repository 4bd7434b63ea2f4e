"""This module holds the command `embodia serve`."""

from typing import Annotated, Any

from typer import Argument, Option

from embodia import api
from embodia.cli import shared
from embodia.wording import counted


def command(
    policy: Annotated[
        str, Argument(metavar="POLICY|PLANNER", help=f"{shared.POLICY_HELP} Or a planner's run or folder.")
    ],
    host: Annotated[
        str,
        Option(
            metavar="HOST",
            help="The address to listen on. For other machines to connect, give 0.0.0.0, and set a key "
            "in the environment variable EMBODIA_API_KEY.",
        ),
    ] = "127.0.0.1",
    port: Annotated[int, shared.port_option("The port to listen on. With 0, a free one is taken.")] = 8000,
    embodiment: shared.Embodiment = None,
    card: shared.PolicyCard = None,
    task: Annotated[
        str | None, Option(metavar="TEXT", help="The instruction for a client that sends no prompt.")
    ] = None,
    planner: shared.Planner = None,
    client: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="Which other project's client connects: droid, droid-positions, aloha, libero or robolab. "
            "By default, each is recognised by the keys that it sends. Give embodia to accept only Embodia's "
            "own keys.",
        ),
    ] = None,
    limit: Annotated[
        bool,
        Option("--limit", help="Keep actions within the range and the largest step of the training data."),
    ] = False,
    tls_cert: Annotated[
        str | None, Option(metavar="FILE", help="A certificate as a PEM file, with which to serve wss://.")
    ] = None,
    tls_key: Annotated[
        str | None, Option(metavar="FILE", help="The certificate's private key, as a PEM file.")
    ] = None,
    compile: shared.Compile = None,
    assignments: Annotated[
        shared.Assignments,
        shared.set_option(
            f"{shared.INFERENCE_SETTING}, {shared.PLANNER_SETTING}, or a limit, as in limits.max_step=0.1"
        ),
    ] = None,
    as_json: shared.Json = False,
) -> None:
    """Serve a policy to robots, or a planner to chat clients.

    A robot sends its pictures, state and instruction over a websocket, and gets the next actions. The
    protocol is openpi's, so openpi's client works with it. The server prints the keys that it expects, and
    runs until Ctrl-C. A planner answers OpenAI's chat protocol, which --planner and LeRobot's planner client
    speak.
    """
    from embodia.platform.progress import say

    def describe_policy(summary: dict[str, Any]) -> None:
        keys = ["prompt", *(f"observation/{camera}" for camera in summary["cameras"])]
        if summary["state"]:
            keys.append(f"observation/state ({counted('value', summary['state'])})")
        steps, action_dim = summary["actions"]
        reply = f"{counted('action', steps)} of {counted('value', action_dim)}"
        say(f"Send {', '.join(keys)}. A reply has {reply}.")
        if not summary["limits"]:
            say("Actions are not limited. For a real robot, add --limit.")
        if summary["planner"]:
            say(f"The prompt is the whole task, and {summary['planner']} names its subtasks.")

    def ready(summary: dict[str, Any]) -> None:
        say(f"Serving {summary['checkpoint']} at {summary['address']}. Ctrl-C stops it.")
        if "model" in summary:
            say(f"It answers chat requests as the model {summary['model']}. Give that address to --planner.")
        else:
            describe_policy(summary)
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
        task=task,
        planner=planner,
        client=client,
        limit=limit,
        tls_cert=tls_cert,
        tls_key=tls_key,
    )
