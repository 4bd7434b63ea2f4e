"""This module compares a card with the one that a data set was made with.

A card gives values, by its streams, columns, shifts and treatments, and it describes them, by the robot and
by names, meanings, units and views. Only the description can change once the episodes are converted.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from embodia.datasets import layout
from embodia.datasets.card import Card, CardCamera, CardPart
from embodia.datasets.convert.ledger import Ledger
from embodia.embodiment import Part
from embodia.errors import InputError
from embodia.platform.config.inputs import as_stored
from embodia.platform.redaction import public_address
from embodia.platform.storage import changes
from embodia.platform.storage.files import read_stored, write_json
from embodia.platform.storage.output import BOOKKEEPING, StageRequest
from embodia.schema import stable_dump

# These keys of a card change no value in the data set, or are accounted for in each episode's version.
INCIDENTAL_CARD_KEYS = ("assumed", "droid_labels")

_REQUEST = f"{BOOKKEEPING}/job.json"
_STREAM_KEYS = ("robot", "cameras", "pictures", "state", "action")  # these are compared stream by stream
_WITHOUT_EFFECT = (None, 0, "rgb", "none")  # as values of a treatment
_STATED_KEYS = ("meaning", "unit", "rotation", "open", "closed")
_UNSTATED = (None, "other", "unknown")


def request(card: Card) -> dict[str, Any]:
    """Return what binds a data set's folder to a card."""
    return {"card": stable_dump(card, exclude=INCIDENTAL_CARD_KEYS)}


def stored_card(out: Path) -> Card | None:
    """Return the card that the data set at `out` is bound to, or None if `ingest` has not begun one there."""
    if not (out / _REQUEST).exists() or not Ledger.read(out).sources:
        return None
    stored = read_stored(out / _REQUEST, StageRequest)
    if stored.stage != "ingest":
        return None
    values = stored.request["card"]
    with suppress(InputError):  # the side file is missing until assembly, and may be damaged
        applied = read_stored(out / layout.SIDE_FILE, layout.SideFile).card
        values = values | (applied.model_dump(include=set(INCIDENTAL_CARD_KEYS)) if applied else {})
    return Card.model_validate(values)


def bind(out: Path, card: Card) -> None:
    """Bind the data set at `out` to another card."""
    write_json(out / _REQUEST, StageRequest(stage="ingest", request=as_stored(request(card))))


def without_secrets(card: Card) -> Card:
    """Return a card as it may be stored, which is with the public address of its labels."""
    labels = public_address(card.droid_labels) if card.droid_labels else card.droid_labels
    return card.model_copy(update={"droid_labels": labels})


def are_same(first: Card, second: Card) -> bool:
    """Tell whether two cards make the same data set."""
    return as_stored(request(first)) == as_stored(request(second))


def value_changes(before: Card, now: Card) -> Iterator[str]:
    """Yield a phrase for each way in which the cards themselves show that they give other values.

    The rest depends on the recordings: whether names and positions pick the same columns, and whether another
    meaning is interpolated otherwise.
    """
    old, new = (stable_dump(card, exclude=INCIDENTAL_CARD_KEYS + _STREAM_KEYS) for card in (before, now))
    change = changes.describe(as_stored(old), new)
    if change:
        yield change
    old_cameras, new_cameras = (
        ", ".join(sorted(footage(card, camera) for camera in card.cameras)) or "none"
        for card in (before, now)
    )
    if old_cameras != new_cameras:
        yield f"its cameras were {old_cameras}, and are now {new_cameras}"
    for vector in ("state", "action"):
        old_columns = _columns(getattr(before, vector))
        new_columns = _columns(getattr(now, vector))
        if len(old_columns) != len(new_columns):
            yield f"its {vector} had {len(old_columns)} columns, and now has {len(new_columns)}"
            continue
        for index, (old_column, new_column) in enumerate(zip(old_columns, new_columns, strict=True)):
            if not old_column.may_be(new_column):
                yield f"column {index} of its {vector} was {old_column}, and is now {new_column}"
                break


def any_change(before: Card, now: Card) -> str:
    """Return a phrase that names the first keys in which two cards differ."""
    return changes.describe(as_stored(request(before)), request(now))


def conflicts(before: Card, now: Card) -> list[str]:
    """Return a phrase for each way in which cards give other values, or say that they mean other things."""
    return [*value_changes(before, now), *_contradictions(before, now)]


def _contradictions(before: Card, now: Card) -> Iterator[str]:
    """Yield a phrase for each vector that the cards describe in conflicting ways, unknowns aside."""
    for vector in ("state", "action"):
        for old, new in zip(_columns(getattr(before, vector)), _columns(getattr(now, vector)), strict=False):
            pairs = [(getattr(old.part, key), getattr(new.part, key)) for key in _STATED_KEYS]
            if any(a != b and a not in _UNSTATED and b not in _UNSTATED for a, b in pairs):
                yield f"its {vector} had {old.part}, and now has {new.part}"
                break


def footage(card: Card, camera: CardCamera) -> str:
    """Describe a camera by all that decides its pictures: its stream and its treatment."""
    treatment = card.treatment(camera).model_dump()
    return _with_keys(
        camera.source, {key: value for key, value in treatment.items() if value not in _WITHOUT_EFFECT}
    )


def _with_keys(text: str, keys: dict[str, Any]) -> str:
    listed = ", ".join(f"{key}: {value}" for key, value in keys.items())
    return f"{text} ({listed})" if listed else text


class _Column(NamedTuple):
    """A column of the state or the action is one that its part picks from a stream."""

    part: CardPart
    pick: int | str  # its position in the stream, or its name there

    @property
    def stream(self) -> str:
        """The stream, with the keys that say how its rows are taken."""
        described = {*Part.model_fields, "source", "start", "names"}
        return _with_keys(
            f"'{self.part.source}'", self.part.model_dump(exclude=described, exclude_defaults=True)
        )

    def may_be(self, other: "_Column") -> bool:
        """Tell whether two columns are the same, or may be as one is picked by name and one by position."""
        return self.stream == other.stream and (
            self.pick == other.pick or type(self.pick) is not type(other.pick)
        )

    def __str__(self) -> str:
        return f"column {self.pick} of {self.stream}"


def _columns(parts: tuple[CardPart, ...]) -> list[_Column]:
    columns = []
    for part in parts:
        picks = [name.casefold() for name in part.names] or range(part.start, part.start + part.size)
        columns += [_Column(part, pick) for pick in picks]
    return columns
