"""This script prints the card of an Isaac Lab task: python -m embodia.simulators.isaaclab TASK [KEY=VALUE...]

With that card, files from Isaac Lab's own recorder ingest with the embodiment that the simulator has.
"""

import argparse
import shlex
import sys
from contextlib import closing

import yaml

from embodia.datasets.card import CardPart
from embodia.errors import InputError
from embodia.platform.config import settings
from embodia.simulators.isaaclab import cards
from embodia.simulators.isaaclab.simulator import IsaacLab, Options


def card_text(task: cards.Description) -> str:
    """Return a task's card as YAML, with the observation terms that it leaves out as comments."""
    card = cards.derive(task)
    # Isaac Lab's recorder stores only the pictures that are terms of the group `policy`.
    recorded = tuple(camera for camera in card.cameras if camera.source.startswith("obs/"))
    values = card.model_copy(update={"cameras": recorded}).model_dump(mode="json", exclude_defaults=True)
    text = yaml.safe_dump(values, sort_keys=False, default_flow_style=None, width=sys.maxsize)
    left_out = [part for part in cards.observation_parts(task) if part not in card.state]
    if left_out:
        text += "# These terms may join the state too:\n" + "".join(map(_as_comment, left_out))
    return text


def _as_comment(part: CardPart) -> str:
    values = part.model_dump(mode="json", exclude_defaults=True)
    return "# - " + yaml.safe_dump(values, sort_keys=False, default_flow_style=True, width=sys.maxsize)


def main() -> None:
    """Print the card of the task that the command line names."""
    parser = argparse.ArgumentParser(
        "python -m embodia.simulators.isaaclab", description="Print a task's card."
    )
    parser.add_argument("task", help="ID, MODULE:ID or FILE.py:ID, with or without isaaclab: before it")
    parser.add_argument("overrides", nargs="*", help="Isaac Lab's own, such as physics=newton_mjwarp")
    arguments = parser.parse_args()
    try:
        overrides = {"overrides": shlex.join(arguments.overrides)}
        options = settings.validate(overrides, {}, Options, lambda _: "The command line")
        with closing(IsaacLab(arguments.task.removeprefix("isaaclab:"), options.model_dump())) as simulator:
            print(card_text(simulator.description), end="")
    except InputError as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
