"""This module reads the replay buffers of UMI and Diffusion Policy, which are zarr stores.

Each array under data/ holds the rows of all episodes end to end, and meta/episode_ends says where each ends.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import pairwise
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from embodia.datasets import limits
from embodia.datasets.card import Card
from embodia.datasets.episode import BadEpisode, reading
from embodia.datasets.pictures import Stills
from embodia.datasets.readers import Entry, Reader, zarr_cards
from embodia.datasets.readers.zarr_arrays import Store, chunk_keys, file_shape, open_zip
from embodia.datasets.recording import DEPTH, Recording, is_named_as_depth
from embodia.datasets.video.clip import Clip
from embodia.platform.storage import Source
from embodia.platform.storage.source import beside

_DATA = "data"
_META = "meta"
_ENDS = "meta/episode_ends"
_ZIP_SUFFIX = ".zarr.zip"
_TIMESTAMP = "timestamp"
_PICTURES_NDIM = 4  # [frames, height, width, channels], or with the channels first
_CHANNELS = (1, 3, 4)
_NUMERIC_KINDS = "biuf"  # NumPy's codes for booleans, integers, unsigned integers and floats
_TEXT_KINDS = "UT"
_BYTES_PER_READ = 16 << 20


class ZarrReader(Reader):
    """This reader takes each run of rows of a replay buffer as an episode, with its videos if it has any.

    An entry's key holds the store's folder and zip file, the episode's index and rows, and each array's path
    with whether it lacks a chunk of those rows.
    """

    @staticmethod
    def recognises(source: Source) -> bool:
        return bool(_roots(source.names) or source.ending(_ZIP_SUFFIX))

    def episodes(self) -> Iterator[Entry]:
        for root in _roots(self.source.names):
            yield from self._episodes_in(root, None)
        for archive in self.source.ending(_ZIP_SUFFIX):
            try:
                with reading("the zip file"):
                    roots = _roots(open_zip(self.source, archive).namelist())
                if not roots:
                    raise BadEpisode(f"it has no {_ENDS}, so it is no replay buffer.")
            except BadEpisode as error:
                yield Entry((archive,), damage=str(error))
                continue
            for root in roots:
                yield from self._episodes_in(root, archive)

    def _episodes_in(self, root: str, archive: str | None) -> Iterator[Entry]:
        store = Store(self.source, root, archive)
        first_file = archive or root + ("zarr.json" if store.holds("zarr.json") else ".zgroup")
        try:
            with reading("the store"):
                ends = _episode_ends(store)
                paths = [*store.array_paths(_DATA), *store.array_paths(_META)]
        except BadEpisode as error:
            yield Entry((first_file,), damage=str(error))
            return
        paths.remove(_ENDS)
        arrays = {}
        for path in paths:
            with suppress(BadEpisode), reading():  # opening an episode gives the reason
                arrays[path] = store.array(path)

        videos = {} if archive else self._videos(root)
        for index, (start, end) in enumerate(pairwise([0, *ends])):
            chunks, incomplete = _find_chunks(store, arrays, index, start, end)
            files = [] if archive else [root + key for key in chunks] + videos.get(str(index), [])
            label = f"{root if archive else ''}episode {index}"
            lacks_chunk = {path: path in incomplete for path in paths}
            yield Entry((first_file, *files), label, (root, archive, index, start, end, lacks_chunk))

    def _videos(self, root: str) -> dict[str, list[str]]:
        """Return the videos that a real robot's recorder puts beside the store, by their episode's number."""
        videos = defaultdict(list)
        for name in self.source.under(beside(root.removesuffix("/"), "videos/")):
            if name.endswith(".mp4"):
                videos[PurePosixPath(name).parent.name].append(name)
        return videos

    @contextmanager
    def open(self, entry: Entry) -> Iterator[Recording]:
        root, archive, index, start, end, lacks_chunk = entry.key
        limits.check_length(end - start)
        if start == end:
            raise BadEpisode("it has no steps.")
        store = Store(self.source, root, archive)
        is_last = index + 1 == store.array(_ENDS).shape[0]
        recording = Recording()
        for path, is_incomplete in lacks_chunk.items():
            name = path.removeprefix(f"{_DATA}/")
            try:
                with reading():
                    array = store.array(path)
                    first, last = _rows_of(array, index, start, end)
                    chunk_keys(array, first, last)  # refuses too many
                    if is_incomplete and not store.leaves_out_zeros(path):
                        raise BadEpisode("a chunk of it is missing. Copy the store again.")
                    _add_array(recording, name, array, first, last)
            except BadEpisode as error:
                recording.unusable[name] = str(error).removesuffix(".")
                continue
            if is_last and array.shape[0] > last:
                recording.notes.append(f"'{name}' has rows after the last episode's end, which are not kept.")
            if is_incomplete:
                recording.notes.append(
                    f"Some chunks of '{name}' are not stored, and are read as {array.fill_value}. "
                    "If they held other values, copy the store again."
                )
        self._add_clock_and_videos(recording, [name for name in entry.files if name.endswith(".mp4")])
        yield recording

    def usual_card(self, first: Recording) -> Card | None:
        return zarr_cards.usual_card(first)

    def _add_clock_and_videos(self, recording: Recording, videos: list[str]) -> None:
        """Take the rate from the rows' times. A video starts with the first row, at a rate of its own."""
        for video in videos:
            recording.add_video(f"camera_{PurePosixPath(video).stem}", self.source, video)
        stamps = recording.numbers.get(_TIMESTAMP)
        if stamps is None or len(stamps) < 2:
            return
        seconds = stamps[:, 0].astype(np.float64) - stamps[0, 0]
        gap = np.median(np.diff(seconds))
        if not 0 < gap <= 1:  # these are no seconds
            return
        recording.fps = round(float(1 / gap), 2)
        if not recording.pictures:
            recording.notes.append(
                "It has no pictures. If videos/ lies beside the store, give the folder of both."
            )
        if videos:
            for name, stream in (recording.numbers | recording.pictures).items():
                if isinstance(stream, Clip):
                    recording.times[name] = stream.times
                elif len(stream) == len(seconds):
                    recording.times[name] = seconds


def _roots(names: Iterable[str]) -> list[str]:
    """Return the folder of each replay buffer among some files, which is "" or ends in a slash."""
    marker = f"/{_ENDS}/"
    roots = (f"/{name}".partition(marker)[0] for name in names if marker in f"/{name}")
    return [f"{root}/"[1:] for root in dict.fromkeys(roots) if "__MACOSX" not in root]


def _episode_ends(store: Store) -> list[int]:
    array = store.array(_ENDS)
    if array.ndim != 1 or array.dtype.kind not in "iu" or array.shape[0] > limits.MOST_SAMPLES:
        raise BadEpisode(f"{_ENDS} is {array.dtype} of shape {array.shape}, and no list of row numbers.")
    is_whole = all(map(store.holds, chunk_keys(array, 0, array.shape[0])))
    ends = array[:].astype(np.int64)
    if not is_whole or (np.diff(ends, prepend=0) < 0).any():
        raise BadEpisode(f"{_ENDS} lacks a chunk, or its numbers go down. Copy the store again.")
    return ends.tolist()


def _find_chunks(
    store: Store, arrays: dict[str, Any], index: int, start: int, end: int
) -> tuple[list[str], set[str]]:
    """Return the keys of an episode's chunks that are stored, and the paths of the arrays that lack any."""
    stored = []
    incomplete = set()
    for path, array in arrays.items():
        with suppress(BadEpisode):  # opening the episode gives the reason
            limits.check_length(end - start)
            keys = chunk_keys(array, *_rows_of(array, index, start, end))
            held = list(filter(store.holds, keys))
            stored += held
            if len(held) < len(keys):
                incomplete.add(path)
    return stored, incomplete


def _rows_of(array: Any, index: int, start: int, end: int) -> tuple[int, int]:
    """Return the start and end of an episode's rows in an array. One under meta/ has a row an episode."""
    if array.path.startswith(f"{_META}/"):
        start, end = index, index + 1
    rows = array.shape[0] if array.ndim else 0
    if rows < end:
        raise BadEpisode(f"it has {rows:,} rows, and {_ENDS} needs {end:,}.")
    return start, end


def _add_array(recording: Recording, name: str, array: Any, start: int, end: int) -> None:
    """Add some rows of an array as pictures, a text or numbers. Pictures are read later."""
    width = math.prod(array.shape[1:])
    if is_named_as_depth(name) and array.ndim > 2:
        recording.unusable[name] = DEPTH
    elif _holds_pictures(name, array):
        limits.check_picture(*sorted(array.shape[1:])[1:])
        recording.pictures[name] = Stills(end - start, partial(_read_pictures, array, start, end))
    elif array.dtype.kind not in _NUMERIC_KINDS + _TEXT_KINDS:
        recording.unusable[name] = f"its type, {array.dtype}, is not numbers or text"
    elif recording.admits(name, width):
        limits.check_record("it", (end - start) * width * array.dtype.itemsize)
        values = array[start:end]
        if array.dtype.kind in _TEXT_KINDS:
            recording.add_text(name, values.ravel().tolist())
        else:
            recording.add_numbers(name, values)


def _holds_pictures(name: str, array: Any) -> bool:
    if array.ndim != _PICTURES_NDIM or not (array.shape[-1] in _CHANNELS or array.shape[1] == 3):
        return False
    is_geometry = any(word in name.lower() for word in ("point", "xyz", "flow", "normal"))
    return array.dtype == np.uint8 or (array.dtype.kind == "f" and not is_geometry)


def _read_pictures(array: Any, start: int, end: int) -> Iterator[np.ndarray]:
    """Yield each picture as uint8 [height, width, 3]. Floats run to 255, as PushT's do, or else to 1."""
    is_float = array.dtype.kind == "f"
    is_fraction = is_float and all(block.max() <= 1 for block in _blocks(array, start, end))
    for block in _blocks(array, start, end):
        if is_float:
            scaled = np.rint(block * 255 if is_fraction else block)
            if not (scaled.min() >= 0 and scaled.max() <= 255):
                raise BadEpisode(f"the pixels of {array.path} do not lie in 0 to 1 or 0 to 255.")
            block = scaled.astype(np.uint8)
        if block.shape[-1] not in _CHANNELS:
            block = np.moveaxis(block, 1, -1)
        is_grey = block.shape[-1] == 1
        yield from np.ascontiguousarray(block.repeat(3, axis=-1) if is_grey else block[..., :3])


def _blocks(array: Any, start: int, end: int) -> Iterator[np.ndarray]:
    """Yield some rows in blocks that end where the array's files do, so that each is decoded once."""
    rows_per_file = file_shape(array)[0]
    bytes_per_file = rows_per_file * math.prod(array.shape[1:]) * array.dtype.itemsize
    limits.check_record(f"a block of {array.path}", bytes_per_file)
    step = rows_per_file * max(1, _BYTES_PER_READ // bytes_per_file)
    for first in range(start - start % step, end, step):
        with reading(array.path):
            block = array[max(first, start) : min(first + step, end)]
        yield block
