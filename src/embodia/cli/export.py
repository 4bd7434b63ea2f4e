"""This module holds the command `embodia export`."""

from typing import Annotated

from typer import Argument, Option

from embodia import api
from embodia.cli import shared
from embodia.wording import counted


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
            metavar="OUT",
            help="The new folder to write, or a repository on the Hugging Face hub: hf://OWNER/NAME for a "
            "policy, and hf://datasets/OWNER/NAME for a data set.",
        ),
    ],
    to: Annotated[
        str | None,
        Option(
            metavar="LIBRARY",
            help="The library that will load the folder. By default, the policy's own: diffusers for "
            "Cosmos3, lerobot for LeRobot's policies, rdt, groot-n15, or transformers for a planner. Cosmos3 "
            "can also go to lerobot.",
        ),
    ] = None,
    embodiment: shared.Embodiment = None,
    card: shared.DatasetCard = None,
    public: Annotated[
        bool,
        Option("--public", help="Let everyone see the repository on the hub. By default, it is private."),
    ] = False,
    assignments: Annotated[shared.Assignments, shared.set_option(shared.INFERENCE_SETTING)] = None,
    as_json: shared.Json = False,
) -> None:
    """Write a policy or a data set for other libraries, or to the hub.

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
        sizes = f"{counted('episode', summary['episodes'])} and {counted('frame', summary['frames'])}"
        say(f"{place} has {sizes}.")
    else:
        say(f"{summary['checkpoint']} is in {place}, for {summary['to']}")
    if as_json:
        shared.print_json(summary)
