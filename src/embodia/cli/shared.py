"""This module holds the options and the output that the commands have in common."""

import json
import os
import sys
import webbrowser
from pathlib import Path
from typing import Annotated, Any

import typer

from embodia.cli import completion

_REJECTIONS_SHOWN = 10

Json = Annotated[bool, typer.Option("--json", help="Print the result to stdout as one JSON object.")]
Compile = Annotated[
    bool | None,
    typer.Option(
        "--compile/--no-compile",
        show_default=False,
        help="Compile the model with torch.compile, which starts slower and acts faster. "
        "By default, it is compiled on a GPU and not on a CPU.",
    ),
]
Embodiment = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="The robot to use, if the policy was trained for several. Each is named after its data set.",
    ),
]
Model = Annotated[
    str | None,
    typer.Option(
        metavar="MODEL",
        help="The model to start from, in place of the recipe's: a folder, a name on the Hugging Face hub, "
        "a checkpoint, or the output of lerobot-train.",
    ),
]
Recipe = Annotated[
    str,
    typer.Argument(
        metavar="RECIPE",
        autocompletion=completion.built_in("recipe"),
        help="How to train: a built-in recipe, such as tiny, own-robot or nano-droid, or a YAML file.",
    ),
]
Dataset = Annotated[
    str,
    typer.Argument(
        metavar="DATASET", help="A data set that `embodia ingest` made, or any other LeRobot data set."
    ),
]
RunFolder = Annotated[
    str,
    typer.Option(metavar="RUN", help="The folder for the checkpoints and metrics, on a disk or in a bucket."),
]
Steps = Annotated[
    int | None,
    typer.Option(metavar="N", min=1, help="The optimizer step to train up to, in place of the recipe's."),
]
SaveEvery = Annotated[
    int | None,
    typer.Option(
        metavar="N", min=1, help="The optimizer steps between two checkpoints, in place of the recipe's."
    ),
]
Nodes = Annotated[
    int | None,
    typer.Option(
        metavar="N",
        min=1,
        help="How many machines train. Give it with --gpus-per-node, in place of --workers.",
    ),
]
GpusPerNode = Annotated[
    int | None, typer.Option(metavar="N", min=1, help="How many GPUs of each machine train.")
]
MissingTask = Annotated[
    str | None, typer.Option(metavar="TEXT", help="The instruction for episodes that have none.")
]
Assignments = list[str] | None

NEW_DATASET_HELP = "The folder for the new data set, on a disk or in a bucket."
POLICY_HELP = (
    "A checkpoint, a training run (for its last checkpoint), or a model's folder or name on the "
    "Hugging Face hub."
)
INFERENCE_SETTING = "an inference setting, as in policy.sampling_steps=4"
PLANNER_HELP = (
    "A vision-language model that names the policy's next subtask: a planner's run, a model's folder, or the "
    "http:// address of an OpenAI-style chat server, whose key is in EMBODIA_PLANNER_API_KEY."
)
PLANNER_SETTING = "a planner's setting, as in planner.interval=2"


def card_option(help: str) -> Any:
    """Return the --card option of a command."""
    return typer.Option(metavar="CARD", autocompletion=completion.built_in("card"), help=help)


def suite_option(help: str) -> Any:
    """Return the --suite option of a command."""
    return typer.Option(metavar="SUITE", autocompletion=completion.built_in("suite"), help=help)


def port_option(help: str) -> Any:
    """Return the --port option of a command."""
    return typer.Option(metavar="N", min=0, max=65535, help=help)


SourceCard = Annotated[
    str | None,
    card_option(
        "The card that says which streams are the cameras, the state and the action: a built-in one, such as "
        "droid, or a YAML file. Many formats need none."
    ),
]
DatasetCard = Annotated[
    str | None,
    card_option(
        "The card of a LeRobot data set that `embodia ingest` did not make: a built-in one, such as so101, "
        "or a YAML file. By default, the one that the data set's metadata suggests."
    ),
]
PolicyCard = Annotated[
    str | None,
    card_option(
        "The robot of a model that Embodia did not train: a built-in card, such as droid, a card's YAML "
        "file, or a data set that `embodia ingest` made."
    ),
]
Planner = Annotated[str | None, typer.Option(metavar="PLANNER", help=PLANNER_HELP)]


def set_option(what: str) -> Any:
    """Return the --set option of a command. `what` names the keys that it changes, with an example."""
    return typer.Option(
        "--set", metavar="KEY=VALUE", help=f"Change {what}. Repeat the flag for several keys."
    )


def overrides(assignments: Assignments) -> dict[str, Any]:
    """Parse the KEY=VALUE words of --set."""
    from embodia.platform.config.settings import parse_overrides

    return parse_overrides(assignments or [])


def absolute(out: str | Path) -> Path:
    """Return an output folder as the stages name it."""
    from embodia.platform.storage.files import location

    return location(out)


def say_rejections(rejected: list[dict[str, str]], listed_in: str) -> None:
    """Name the first episodes that were set aside, and say where the rest are listed."""
    from embodia.platform.progress import say

    for rejection in rejected[:_REJECTIONS_SHOWN]:
        say(f"Set aside {rejection['source']}: {rejection['reason']}")
    if len(rejected) > _REJECTIONS_SHOWN:
        say(f"{len(rejected)} episodes were set aside in all; {listed_in} lists them.")


def open_in_browser(url: str) -> None:
    """Open a page for a user who sits at this machine's screen."""
    if sys.stderr.isatty() and ("DISPLAY" in os.environ or "WAYLAND_DISPLAY" in os.environ):
        webbrowser.open(url)


def print_json(value: dict[str, Any]) -> None:
    """Print a command's result at once, as a server goes on running after it."""
    print(json.dumps(value, default=str), flush=True)
