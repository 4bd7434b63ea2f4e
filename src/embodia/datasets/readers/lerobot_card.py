"""This module works out the card of a LeRobot data set from its metadata."""

import re

from embodia.datasets import layout, orientations
from embodia.datasets.card import Card, CardCamera, CardPart, guess_camera, load_card, side_by_side
from embodia.datasets.episode import ACTION, IMAGES, STATE
from embodia.datasets.readers import droid_labels, lerobot_features, lerobot_simulated, lerobot_so_arms
from embodia.datasets.readers.lerobot_meta import Metadata
from embodia.datasets.recording import Recording, is_named_as_depth
from embodia.platform.storage.files import parse_stored

_CAMERA_PREFIX = re.compile(r"^(observation\.images?|observation|video)\.")


def usual_card(meta: Metadata, first: Recording) -> Card | None:
    """Return the card of our own data set, of DROID, of an SO arm, of a simulator, or of the usual layout."""
    if meta.source.exists(meta.root + layout.SIDE_FILE):
        return _card_from_side_file(meta)
    droid_card = droid_card_name(meta)
    if droid_card:
        return load_card(droid_card)
    if ACTION not in first.numbers:
        return None
    cameras = _cameras(meta)
    arm_card = lerobot_so_arms.card_of_robot_type(meta, cameras)
    if arm_card:
        return arm_card
    simulator_card = lerobot_simulated.card_of_simulator(meta, cameras)
    if simulator_card:
        return simulator_card
    return Card(
        format="lerobot",
        robot=str(meta.info.get("robot_type") or "unknown"),
        fps=meta.fps,
        cameras=cameras,
        state=_parts(meta, first, STATE, "state") if STATE in first.numbers else (),
        action=_parts(meta, first, ACTION, "action"),
    )


def fitted(meta: Metadata, card: Card) -> Card:
    """Give the built-in card of an SO arm the data set's cameras, rate and joints. Leave any other as is."""
    if card.robot in lerobot_so_arms.CARDS and card == load_card(card.robot):
        return lerobot_so_arms.fitted(card, meta, _cameras(meta))
    return card


def droid_card_name(meta: Metadata) -> str | None:
    """Return the name of the built-in card if the data set is a port of DROID."""
    return next((name for key, name in droid_labels.LEROBOT_PORTS.items() if key in meta.features), None)


def _cameras(meta: Metadata) -> tuple[CardCamera, ...]:
    """Describe the features that are colour cameras, in the metadata's order.

    A camera that no episode has a file for is left out. One that only some lack sets those episodes aside.
    One that is only named after depth may hold renderings, which a user's own card can take.
    """
    present = meta.keys("image") + [key for key in meta.keys("video") if _has_videos(meta, key)]
    depth = lerobot_features.depth_keys(meta)
    return tuple(
        guess_camera(_CAMERA_PREFIX.sub("", key), key)
        for key in meta.features
        if key in present and key not in depth and not is_named_as_depth(key)
    )


def _has_videos(meta: Metadata, key: str) -> bool:
    if any(meta.source.exists(meta.video(row, key)[0]) for row in meta.episodes[:1]):
        return True
    return any(f"/{key}/" in name for name in meta.source.under(f"{meta.root}videos/"))


def _parts(meta: Metadata, first: Recording, stream: str, modality: str) -> tuple[CardPart, ...]:
    """Describe the state or the action. LeRobot stores no meanings, so every part's is "other"."""
    width = first.numbers[stream].shape[1]
    labels = first.labels.get(stream, [])
    spans = _body_part_spans(meta, modality, width)
    if spans is None:
        spans = {modality: (0, width)}
    return tuple(
        CardPart(
            name=name,
            meaning="other",
            source=stream,
            start=start,
            size=end - start,
            names=tuple(labels[start:end]),
        )
        for name, (start, end) in spans.items()
    )


def _body_part_spans(meta: Metadata, modality: str, width: int) -> dict[str, tuple[int, int]] | None:
    """Return each body part's columns, which GR00T's data sets list, if they cover the stream in order."""
    modality_file = f"{meta.root}meta/modality.json"
    if not meta.source.exists(modality_file):
        return None
    body_parts = meta.source.read_json(modality_file).get(modality, {})
    spans = {name: (part.get("start", 0), part.get("end", 0)) for name, part in body_parts.items()}
    covered: list[int] = []
    for start, end in spans.values():
        covered += range(start, min(end, width + 1))  # one column too many is enough to show an overrun
    return spans if covered == list(range(width)) else None


def _card_from_side_file(meta: Metadata) -> Card:
    """Return the card that reads one of our own data sets back as it was written."""
    name = meta.root + layout.SIDE_FILE
    side_file = parse_stored(meta.source.locate(name), meta.source.read_json(name), layout.SideFile)
    embodiment = orientations.embodiment_of(side_file)
    return Card(
        format="lerobot",
        robot=embodiment.robot,
        fps=embodiment.fps,
        cameras=tuple(
            CardCamera(**stored.model_dump(), source=IMAGES + stored.name) for stored in embodiment.cameras
        ),
        state=side_by_side(STATE, [part.model_dump() for part in embodiment.state]),
        action=side_by_side(ACTION, [part.model_dump() for part in embodiment.action]),
        assumed=side_file.card.assumed if side_file.card else {},
    )
