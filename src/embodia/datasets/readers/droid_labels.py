"""The files that DROID's makers publish beside the recordings: keep ranges and instructions."""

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
_PATHS = "episode_id_to_path.json"
_MOVING = "observation/controller_info/movement_enabled"
_EPISODE = re.compile(r"[^/]+/(?:success|failure)/\d{4}-\d\d-\d\d/[^/]+")


def episode_id(path: str) -> str | None:
    """<lab>/<success or failure>/<date>/<folder>, from any path that holds it."""
    return next(reversed(_EPISODE.findall(path)), None)


def succeeded(identity: str | None) -> bool | None:
    return identity.split("/")[1] == "success" if identity and _EPISODE.fullmatch(identity) else None


def find(source: Source) -> str | None:
    """The folder of the source that holds these files."""
    found = source.called(KEEP_RANGES) + source.called(ANNOTATIONS)
    return source.locate(beside(found[0], "")) if found else None


@dataclass(frozen=True)
class _Labels:
    ranges: dict[str, list[tuple[int, int]]]  # by episode id
    wordings: dict[str, list[str]]  # by uuid
    uuids: dict[str, str]  # by episode id


def stamps(folder: str) -> tuple[Any, ...]:
    """Changes when the labels do."""
    source = Source(folder)
    found = tuple(source.stamp(name) for name in (KEEP_RANGES, ANNOTATIONS, _PATHS))
    if not any(size for size, _ in found[:2]):
        raise InputError(f"{source} holds neither {KEEP_RANGES} nor {ANNOTATIONS}. Mend `droid_labels`.")
    return found


def apply(recording: Recording, folder: str, version: tuple[Any, ...]) -> None:
    labels, key = _load(folder, version), _key(recording.episode_id or "")
    if wordings := labels.wordings.get(recording.texts.get("uuid") or labels.uuids.get(key, "")):
        recording.texts[TASK] = CAPTION_SEPARATOR.join(wordings)
    recording.keep_ranges = labels.ranges.get(key)
    if recording.keep_ranges and _MOVING in recording.numbers:
        # The ranges count RLDS steps, which leave out the raw rows in which the operator paused.
        rows = np.flatnonzero(recording.numbers[_MOVING])
        spans = (rows[start:end] for start, end in recording.keep_ranges)
        recording.keep_ranges = [(int(span[0]), int(span[-1]) + 1) for span in spans if len(span)]


def _key(path: str) -> str:
    return (episode_id(path) or path).replace(":", "_")  # some copies have no colons in folder names


@lru_cache(maxsize=1)
def _load(folder: str, version: tuple[Any, ...]) -> _Labels:
    source = Source(folder)
    ranges, annotations, paths = (
        source.read_json(name) if source.exists(name) else {} for name in (KEEP_RANGES, ANNOTATIONS, _PATHS)
    )
    try:
        return _Labels(
            {_key(key): [(int(a), int(b)) for a, b in spans] for key, spans in ranges.items()},
            {uuid: [t for _, t in sorted(texts.items()) if t] for uuid, texts in annotations.items()},
            {_key(path): uuid for uuid, path in paths.items()},
        )
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"DROID's label files in {source} are not as published. Copy them again.") from error
