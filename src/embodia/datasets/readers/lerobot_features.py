"""This module tells what a LeRobot data set's features are: their columns' names, and which hold depth."""

import re
from contextlib import closing, suppress
from typing import Any

from embodia.datasets import stills
from embodia.datasets.episode import BadEpisode, reading
from embodia.datasets.readers import lerobot_tables
from embodia.datasets.readers.lerobot_meta import Metadata, computed_once

_DEPTH_FLAGS = ("is_depth_map", "video.is_depth_map")
_DEEP_GREY = re.compile(r"gray(f|\d)")  # FFmpeg's formats of one channel and over 8 bits
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*")


def column_names(meta: Metadata, key: str, width: int) -> list[str] | None:
    """Return the names of a feature's columns, if it has one for each and they differ beyond case."""
    declared = meta.features.get(key, {}).get("names")
    readings = [_flatten(declared)]
    if isinstance(declared, dict):
        groups = {group: _flatten(names) for group, names in declared.items()}
        readings += groups.values()  # one group may name the columns, and the others something else
        readings.append([f"{group}.{name}" for group, names in groups.items() for name in names])
    for names in readings:
        if len({name.casefold() for name in names}) == len(names) == width:
            return names
    return None


def declares_column_names(meta: Metadata, key: str) -> bool:
    """Tell whether a feature tries to name its columns. A single name, such as "motors", names the axis."""
    return len(_flatten(meta.features.get(key, {}).get("names"))) > 1


def _flatten(names: Any) -> list[str]:
    """Return the names in nested lists and groups, in a {name: column} or in a {column: name}, in order."""
    if isinstance(names, dict):
        if all(isinstance(column, int) for column in names.values()):
            return sorted(names, key=names.__getitem__)
        keys = sorted(names, key=int) if all(key.isdecimal() for key in names) else names
        return _flatten([names[key] for key in keys])
    if isinstance(names, list):
        return [name for item in names for name in _flatten(item)]
    return [] if names is None else [str(names)]


@computed_once
def depth_keys(meta: Metadata) -> list[str]:
    """List the videos and images that hold distances, which no colour camera can be made of."""
    keys = [key for key in meta.keys("video") + meta.keys("image") if _is_declared_as_depth(meta, key)]
    return keys + [key for key in meta.keys("image") if key not in keys and _has_deep_pixels(meta, key)]


def _is_declared_as_depth(meta: Metadata, key: str) -> bool:
    details = meta.features[key] | meta.video_info(key)
    if any(details.get(flag) for flag in _DEPTH_FLAGS):
        return True
    return bool(_DEEP_GREY.match(str(details.get("video.pix_fmt"))))


def _has_deep_pixels(meta: Metadata, key: str) -> bool:
    """Tell whether the first picture is a 16-bit PNG or a TIFF, in which LeRobot stores only depth."""
    for row in meta.episodes[:1]:
        images = lerobot_tables.images_in(meta, meta.data_file(row), key, int(row["episode_index"]))
        with suppress(BadEpisode), reading(), closing(images):  # reading the episode names any damage
            image = next(images)
            return stills.is_depth(image) or image.startswith(_TIFF_SIGNATURES)
    return False
