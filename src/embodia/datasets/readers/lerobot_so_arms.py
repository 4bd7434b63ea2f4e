"""This module fits the built-in cards of the SO-100 and the SO-101 to a LeRobot data set."""

import re

from embodia.datasets.card import Card, CardCamera, CardPart, load_card
from embodia.datasets.episode import ACTION, STATE
from embodia.datasets.readers.lerobot_features import column_names
from embodia.datasets.readers.lerobot_meta import Metadata
from embodia.errors import InputError

CARDS = ("so100", "so101")
_MOTORS = ("shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper")
# This matches a `robot_type` without its punctuation, such as so100, so101_follower or bi_so_follower.
_ROBOT_TYPE = re.compile(r"(bi)?so(arm)?(?P<model>10[01])?(follower)?(bimanual)?")
# LeRobot has called a motor main_gripper, gripper.pos and left_gripper.pos.
_AROUND_MOTOR = re.compile(r"^main_|\.pos$")


def card_of_robot_type(meta: Metadata, cameras: tuple[CardCamera, ...]) -> Card | None:
    """Return an SO arm's card, if `robot_type` names one and the action and the state hold its motors."""
    robot_type = str(meta.info.get("robot_type"))
    match = _ROBOT_TYPE.fullmatch(re.sub(r"[\W_]", "", robot_type.casefold()))
    vectors = [ACTION, STATE] if STATE in meta.features else [ACTION]
    if not match or not all(_holds_motors(meta, key) for key in vectors):
        return None
    card = fitted(load_card(f"so{match['model'] or 101}"), meta, cameras)
    if match["model"]:
        return card
    doubt = f"an SO-101, as LeRobot writes {robot_type} for both arms. For an SO-100, add --card so100."
    return card.model_copy(update={"assumed": card.assumed | {"robot": doubt}})


def fitted(card: Card, meta: Metadata, cameras: tuple[CardCamera, ...]) -> Card:
    """Return the built-in card of an arm with the data set's cameras and rate, and for one arm or two."""
    sides = _sides(meta)
    assumed = {key.replace(".", f".{sides[0]}", 1): text for key, text in card.assumed.items()}
    return card.model_copy(
        update={
            "robot": card.robot if len(sides) == 1 else f"bi_{card.robot}",
            "fps": meta.fps,
            "cameras": cameras,
            "state": _parts(card.state, meta, STATE) if STATE in meta.features else (),
            "action": _parts(card.action, meta, ACTION),
            "assumed": assumed,
        }
    )


def _sides(meta: Metadata) -> tuple[str, ...]:
    """Return what the names of each arm's motors start with."""
    return ("left_", "right_") if meta.declared_width(ACTION) == 2 * len(_MOTORS) else ("",)


def _motor_columns(meta: Metadata, key: str) -> list[str] | None:
    """Return the feature's name for each motor of each arm, or None if it does not name them all."""
    labels = column_names(meta, key, meta.declared_width(key)) or []
    by_motor = {_AROUND_MOTOR.sub("", label.casefold()): label for label in labels}
    motors = [side + motor for side in _sides(meta) for motor in _MOTORS]
    return [by_motor[motor] for motor in motors] if by_motor.keys() >= set(motors) else None


def _holds_motors(meta: Metadata, key: str) -> bool:
    """Tell whether a feature holds the motors and nothing else. Names such as motor_1 do not deny it."""
    width = meta.declared_width(key)
    if width != len(_sides(meta)) * len(_MOTORS):
        return False
    labels = column_names(meta, key, width) or []
    return _motor_columns(meta, key) is not None or all(label[-1:].isdigit() for label in labels)


def _parts(arm: tuple[CardPart, ...], meta: Metadata, key: str) -> tuple[CardPart, ...]:
    """Return the parts of one arm for each side, picked by name if the feature names the motors."""
    columns = _motor_columns(meta, key) or []
    width = meta.declared_width(key)
    if not columns and width != len(_sides(meta)) * len(_MOTORS):
        raise InputError(
            f"'{key}' of {meta.source} has {width} values a row and does not name an SO arm's motors, of "
            f"which each arm has {len(_MOTORS)}. Leave out --card, or give a card of your own."
        )
    parts = []
    for number, side in enumerate(_sides(meta)):
        for part in arm:
            start = number * len(_MOTORS) + part.start
            names = tuple(columns[start : start + part.size])
            parts.append(part.model_copy(update={"name": side + part.name, "start": start, "names": names}))
    return tuple(parts)
