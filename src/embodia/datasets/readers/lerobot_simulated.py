"""This module recognises LeRobot's data sets of PushT, Aloha and Meta-World, which have built-in cards."""

from collections.abc import Sequence
from typing import NamedTuple

from embodia.datasets.card import Card, CardCamera, load_card
from embodia.datasets.readers.lerobot_meta import Metadata
from embodia.embodiment import width


class KnownTask(NamedTuple):
    """A known task has a built-in card, and the instruction and the step limit that LeRobot gives it."""

    card: str
    instruction: str
    steps: int


# The keys are Gymnasium's ids.
KNOWN_TASKS = {
    "gym_pusht/PushT-v0": KnownTask("pusht", "Push the T-shaped block onto the T-shaped target.", 300),
    "gym_aloha/AlohaInsertion-v0": KnownTask("aloha-sim", "Insert the peg into the socket.", 400),
    "gym_aloha/AlohaTransferCube-v0": KnownTask(
        "aloha-sim", "Pick up the cube with the right arm and transfer it to the left arm.", 400
    ),
}
META_WORLD_CARD = "metaworld"

_META_WORLD_ROBOTS = ("metaworld", "sawyer")  # the `robot_type` of the published data, and of new recordings


def card_of_simulator(meta: Metadata, cameras: Sequence[CardCamera]) -> Card | None:
    """Return a simulator's card, if the data set names its robot or task, and has its rate and features."""
    name = META_WORLD_CARD if meta.info.get("robot_type") in _META_WORLD_ROBOTS else _card_of_tasks(meta)
    if name is None:
        return None
    card = load_card(name)
    has_cameras = [camera.source for camera in cameras] == [camera.source for camera in card.cameras]
    has_vectors = all(
        key in meta.features and meta.declared_width(key) == width(parts)
        for key, parts in card.vectors.items()
    )
    return card if has_cameras and has_vectors and meta.fps == card.fps else None


def _card_of_tasks(meta: Metadata) -> str | None:
    """Return the card that all of the data set's instructions belong to, if there is one."""
    card_by_instruction = {task.instruction: task.card for task in KNOWN_TASKS.values()}
    cards = {card_by_instruction.get(instruction) for instruction in meta.tasks().values()}
    return cards.pop() if len(cards) == 1 else None
