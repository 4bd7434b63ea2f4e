"""This module applies the keep ranges and instructions that DROID's makers publish beside the recordings."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from embodia.datasets.episode import CAPTION_SEPARATOR
from embodia.datasets.recording import TASK, Recording
from embodia.errors import InputError
from embodia.platform.storage import Source
from embodia.platform.storage.source import beside

KEEP_RANGES = "keep_ranges_1_0_1.json"
ANNOTATIONS = "droid_language_annotations.json"
# Each port of DROID to LeRobot has a built-in card, and is recognised by the name of one of its cameras.
LEROBOT_PORTS = {
    "observation.image.exterior_image_1_left": "cosmos3-droid",
    "observation.images.exterior_1_left": "droid-lerobot",
}
_EPISODE_PATHS = "episode_id_to_path.json"
_MOVEMENT_ENABLED = "observation/controller_info/movement_enabled"
_EPISODE_ID = re.compile(r"[^/]+/(?:success|failure)/\d{4}-\d\d-\d\d/[^/]+")


@dataclass(frozen=True)
class _Labels:
    """This class holds the contents of the label files, indexed for look-up."""

    keep_ranges: dict[str, list[tuple[int, int]]]  # by episode id
    instructions: dict[str, list[str]]  # by uuid
    uuids: dict[str, str]  # by episode id


def episode_id(path: str) -> str | None:
    """Return the id `<lab>/<success or failure>/<date>/<folder>` from any path that holds one."""
    matches = _EPISODE_ID.findall(path)
    return matches[-1] if matches else None


def succeeded(droid_id: str | None) -> bool | None:
    """Tell whether an episode id names a success, or return None if it is not one of DROID's."""
    if not droid_id or not _EPISODE_ID.fullmatch(droid_id):
        return None
    return droid_id.split("/")[1] == "success"


def find(source: Source) -> str | None:
    """Return the path or URL of the folder within the source that holds the label files, if any does."""
    label_files = source.called(KEEP_RANGES) + source.called(ANNOTATIONS)
    return source.locate(beside(label_files[0], "")) if label_files else None


def stamps(folder: str) -> tuple[Any, ...]:
    """Return a version of the labels in a folder, which changes whenever one of their files does."""
    source = Source(folder)
    keep_ranges = source.stamp(KEEP_RANGES)
    annotations = source.stamp(ANNOTATIONS)
    episode_paths = source.stamp(_EPISODE_PATHS)
    if not any(size for size, _ in (keep_ranges, annotations)):
        raise InputError(f"{source} holds neither {KEEP_RANGES} nor {ANNOTATIONS}. Mend `droid_labels`.")
    return keep_ranges, annotations, episode_paths


def apply(recording: Recording, folder: str, version: tuple[Any, ...]) -> None:
    """Give a recording its instructions and keep ranges. `version` is what `stamps` returned."""
    labels = _load(folder, version)
    key = _lookup_key(recording.episode_id or "")
    uuid = recording.texts.get("uuid") or labels.uuids.get(key, "")
    instructions = labels.instructions.get(uuid)
    if instructions:
        recording.texts[TASK] = CAPTION_SEPARATOR.join(instructions)
    recording.keep_ranges = labels.keep_ranges.get(key)
    if recording.keep_ranges and _MOVEMENT_ENABLED in recording.numbers:
        # The ranges count RLDS steps, which leave out the raw rows in which the operator paused.
        moving_rows = np.flatnonzero(recording.numbers[_MOVEMENT_ENABLED])
        spans = (moving_rows[start:end] for start, end in recording.keep_ranges)
        recording.keep_ranges = [(int(span[0]), int(span[-1]) + 1) for span in spans if len(span)]


def notes(recording: Recording, folder: str | None) -> list[str]:
    """Say why a DROID episode has no keep ranges, if so. `folder` is the card's `droid_labels`."""
    has_id = episode_id(recording.episode_id or "") is not None
    is_droid = has_id or not LEROBOT_PORTS.keys().isdisjoint(recording.pictures)
    if not is_droid or recording.keep_ranges is not None:
        return []
    if not has_id:
        cause = "this copy of DROID does not say which recording an episode is, as nvidia/Cosmos3-DROID does"
    elif folder:
        cause = f"the episode is not in {KEEP_RANGES}, or `droid_labels` lacks that file"
    else:
        cause = f"{KEEP_RANGES} is not in the source. Give its folder with --set droid_labels=FOLDER"
    return [f"DROID's keep ranges cannot be applied, so idle frames are trained on too: {cause}."]


def _lookup_key(path: str) -> str:
    return (episode_id(path) or path).replace(":", "_")  # some copies have no colons in folder names


@lru_cache(maxsize=1)
def _load(folder: str, version: tuple[Any, ...]) -> _Labels:
    """Read the label files. `version` only keeps the cache from serving labels that have changed."""
    source = Source(folder)
    published_ranges = _read_if_present(source, KEEP_RANGES)
    annotations = _read_if_present(source, ANNOTATIONS)
    episode_paths = _read_if_present(source, _EPISODE_PATHS)
    keep_ranges = {}
    instructions = {}
    try:
        for path, spans in published_ranges.items():
            keep_ranges[_lookup_key(path)] = [(int(start), int(end)) for start, end in spans]
        for uuid, texts in annotations.items():
            instructions[uuid] = [text for _, text in sorted(texts.items()) if text]
        uuids = {_lookup_key(path): uuid for uuid, path in episode_paths.items()}
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"DROID's label files in {source} are not as published. Copy them again.") from error
    return _Labels(keep_ranges, instructions, uuids)


def _read_if_present(source: Source, name: str) -> dict[str, Any]:
    return source.read_json(name) if source.exists(name) else {}
