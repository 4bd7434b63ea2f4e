"""This module holds the command `embodia export`."""

from typing import Annotated

from typer import Argument, Option

from embodia import api
from embodia.cli import shared


def command(
    policy: Annotated[
        str,
        Argument(
            metavar="POLICY|DATASET",
            help="A checkpoint, a training run for its last checkpoint, or a data set.",
        ),
    ],
    out: Annotated[
        str,
        Argument(
            help="The new folder to write, or a repository on the Hugging Face Hub: hf://OWNER/NAME for a "
            "policy, and hf://datasets/OWNER/NAME for a data set."
        ),
    ],
    to: Annotated[
        str | None,
        Option(
            metavar="LIBRARY",
            help="The library that will load the folder: diffusers or lerobot for Cosmos3, transformers "
            "for a planner, or one that a plug-in names. By default, the one that the model came "
            "from.",
        ),
    ] = None,
    embodiment: shared.Embodiment = None,
    card: shared.DatasetCard = None,
    public: Annotated[
        bool, Option("--public", help="Let everyone see the repository on the hub. By default it is private.")
    ] = False,
    assignments: Annotated[shared.Assignments, shared.set_option(shared.INFERENCE_SETTING)] = None,
    as_json: shared.Json = False,
) -> None:
    """Write a policy or a data set for other programs, in a folder or on the hub.

    A policy becomes a whole model, which loads without Embodia. A data set becomes a plain LeRobot one, with
    its edits carried out and its episodes numbered anew.
    """
    from embodia.platform.progress import say

    overrides = shared.overrides(assignments)
    summary = api.export(
        policy, out, to=to, embodiment=embodiment, card=card, public=public, overrides=overrides
    )
    place: str = summary.get("url") or summary["out"]
    if summary.get("private"):
        place += " (private)"
    if "dataset" in summary:
        for note in summary["notes"]:
            say(note)
        say(f"{place} has {shared.counted('episode', summary['episodes'])} and {summary['frames']:,} frames.")
    else:
        say(f"{summary['checkpoint']} is in {place}, for {summary['to']}")
    if as_json:
        shared.print_json(summary)
