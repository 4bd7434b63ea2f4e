"""This module sorts numbered picture files into cameras, and adds each to a recording."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from decimal import Decimal
from functools import partial
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np

from embodia.datasets import stills
from embodia.datasets.episode import BadEpisode, reading
from embodia.datasets.pictures import Stills
from embodia.datasets.recording import DEPTH, Recording, is_named_as_depth
from embodia.platform.storage import Source

SUFFIXES = (".jpg", ".jpeg", ".png")
_UNNAMED = "frames"
_NUMBER = re.compile(r"\d+(?:\.\d+)?")  # with its fraction, as the time 1.25 comes before 1.5
# The digit of cam0_0001.jpg tells the camera, and the other number the frame.
_CAMERA_NUMBER = re.compile(r"(?:cam|camera|view)[_-]?\d(?!\d)", re.IGNORECASE)
_HEADER_BYTES = 64


class _Series(NamedTuple):
    """A series is the pictures of one folder whose names differ only in their numbers."""

    folder: str
    words: str  # what the names have in common


def by_camera(paths: Iterable[str], taken: Collection[str]) -> dict[str, list[str]]:
    """Return the paths of each camera's pictures in their order, by the camera's name, which is not `taken`.

    Paths are relative to the episode. A picture that is not one of a numbered series is left out.
    """
    all_series = _find_series(paths)
    series_in_folder = Counter(series.folder for series in all_series)
    long_names = {}
    for series in all_series:
        is_alone = series.folder and series_in_folder[series.folder] == 1
        parts = [series.folder] if is_alone else [series.folder, series.words or _UNNAMED]
        long_names[series] = "/".join(filter(None, parts)).casefold()
    uses = Counter(name.rpartition("/")[2] for name in long_names.values())
    cameras: dict[str, list[str]] = {}
    for series, long_name in long_names.items():
        short_name = long_name.rpartition("/")[2]
        name = short_name if uses[short_name] == 1 else long_name
        while name in taken or name in cameras:
            name += f"_{_UNNAMED}"
        cameras[name] = sorted(all_series[series], key=_numbers)
    return cameras


def _find_series(paths: Iterable[str]) -> dict[_Series, list[str]]:
    found: dict[_Series, list[str]] = defaultdict(list)
    for path in paths:
        if _numbers(path):
            camera, rest = _split_name(path)
            words = re.findall(r"[^\W_]+", f"{camera} {_NUMBER.sub(' ', rest)}")
            found[_Series(path.rpartition("/")[0], "_".join(words))].append(path)
    all_series = {}
    for series, members in found.items():
        suffixes = dict.fromkeys(PurePosixPath(path).suffix for path in members)
        if len(suffixes) == 1 or len(set(map(_numbers, members))) == len(members):
            all_series[series] = members
            continue
        for suffix in suffixes:  # 0001.jpg and 0001.png, such as colour and depth, are two series
            words_with_suffix = f"{series.words}_{suffix[1:]}".lstrip("_")
            all_series[_Series(series.folder, words_with_suffix)] = [
                path for path in members if path.endswith(suffix)
            ]
    return {series: members for series, members in all_series.items() if len(members) > 1}


def _split_name(path: str) -> tuple[str, str]:
    """Return the part of a file's name that numbers its camera, if any, and the rest without the suffix."""
    stem = PurePosixPath(path).stem
    camera = _CAMERA_NUMBER.search(stem)
    rest = _CAMERA_NUMBER.sub(" ", stem, count=1)
    return (camera[0], rest) if camera and _NUMBER.search(rest) else ("", stem)


def _numbers(path: str) -> tuple[Decimal, ...]:
    _, rest = _split_name(path)
    return tuple(map(Decimal, _NUMBER.findall(rest)))


def add_camera(recording: Recording, name: str, source: Source, files: Sequence[str]) -> None:
    """Add a series of pictures as a camera, without decoding them, or say why it is none."""
    folder_and_name = "/".join(PurePosixPath(files[0]).parts[-2:])
    try:
        is_depth = is_named_as_depth(name) or _is_depth_map(source, files[0])
    except BadEpisode as error:
        recording.unusable[name] = str(error).removesuffix(".")
        return
    if is_depth:
        recording.unusable[name] = DEPTH
        return

    last_numbers = np.array([float(_numbers(file)[-1]) for file in files])
    steps = np.diff(last_numbers)
    is_counted = np.median(steps) == 1 and steps.min() >= 1
    if is_counted and steps.max() > 1:
        rows = {len(values) for values in recording.numbers.values()}
        if len(files) not in rows:
            missing = last_numbers[np.argmax(steps > 1)] + 1
            recording.unusable[name] = (
                f"picture {missing:.0f} is missing from the series of {folder_and_name}"
            )
            return
        recording.notes.append(
            f"The numbers of the pictures of '{name}' have gaps. They pair with the rows in order."
        )
    if not is_counted and steps.min() > 0:
        recording.name_stamps[name] = last_numbers
    recording.pictures[name] = Stills(len(files), partial(_read, source, files))


def _is_depth_map(source: Source, file: str) -> bool:
    """Tell from a picture's header whether it is a depth map."""
    with reading(f"the picture {file}"), source.open(file, read_ahead=False) as stream:
        return stills.is_depth(stream.read(_HEADER_BYTES))


def _read(source: Source, files: Sequence[str]) -> Iterator[np.ndarray]:
    for file in files:
        with reading(f"the picture {file}"):
            data = source.read(file)
            try:
                picture = stills.decode(data)
            except BadEpisode as error:
                raise BadEpisode(f"{file}: {error}") from error
        yield picture
