"""This module holds what the readers of HDF5 formats share."""

import gc
import json
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import lru_cache, partial
from itertools import islice
from typing import Any

import h5py
import numpy as np

from embodia.datasets import limits
from embodia.datasets.episode import BadEpisode, reading
from embodia.datasets.pictures import Stills
from embodia.datasets.readers import episodes_to_probe
from embodia.datasets.recording import Recording
from embodia.platform.storage import Source

SUFFIXES = (".h5", ".hdf5")
RAW_PICTURES_NDIM = 4  # [frames, height, width, channels]

_NUMERIC_KINDS = "biuf"  # NumPy's codes for booleans, integers, unsigned integers and floats
_BYTES_KINDS = "SO"  # and for byte strings, of fixed and of varying length
_IMAGE_SIGNATURES = (b"\xff\xd8\xff", b"\x89PN")  # the first three bytes of a JPEG and of a PNG file


@contextmanager
def open_file(source: Source, name: str) -> Iterator[h5py.File]:
    """Open a local or remote HDF5 file for reading."""
    with (
        _garbage_collection_paused() if source.remote else nullcontext(),
        source.open(name) as stream,
        h5py.File(stream, "r") as file,
    ):
        yield file


@contextmanager
def _garbage_collection_paused() -> Iterator[None]:
    """Pause the garbage collector, which could deadlock a remote read.

    h5py holds its lock while fsspec's thread reads. Freeing a handle in that thread would wait for the lock.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@lru_cache(maxsize=1)
def top_names(source: Source) -> set[str]:
    """Return the names at the top level of the first files that open, which tell the formats apart."""

    def names_in(file_name: str) -> set[str]:
        try:
            with reading(), open_file(source, file_name) as file:
                return set(file)
        except BadEpisode:
            return set()

    names_by_file = filter(None, map(names_in, source.ending(*SUFFIXES)))
    return set().union(*islice(names_by_file, episodes_to_probe(source)))


def group(file: h5py.File, path: str) -> h5py.Group:
    """Return the group at `path` without following links, because a link can lead to another file."""
    node = file
    for name in path.split("/"):
        if not isinstance(node.get(name, getlink=True), h5py.HardLink):
            raise BadEpisode(f"the file does not itself hold the group '{path}'.")
        node = node[name]
    return node


def text(value: Any) -> str:
    """Return a stored value as a string. h5py gives some strings as bytes."""
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def json_attribute(node: h5py.Group, name: str) -> dict[str, Any]:
    """Parse an attribute that holds a JSON object. A missing one counts as empty."""
    return json.loads(text(node.attrs.get(name, "{}")))


def read(root: h5py.Group, jpeg_prefix: str | None = None) -> Recording:
    """Return every array under `root` as a stream. Pictures are read later, so the file must stay open.

    A uint8 array of [frames, bytes] whose name starts with `jpeg_prefix` holds a JPEG file in each row.
    """
    recording = Recording()

    def visit(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset):
            may_be_jpeg = name.startswith(jpeg_prefix) if jpeg_prefix else False
            _add_array(recording, name, item, may_be_jpeg)

    root.visititems(visit)
    return recording


def _add_array(recording: Recording, name: str, array: h5py.Dataset, may_be_jpeg: bool) -> None:
    if array.external or array.is_virtual:
        recording.unusable[name] = "its values lie in another file"
    elif array.ndim == 0:
        _add_scalar(recording, name, array)
    elif _holds_pictures(array, may_be_jpeg):
        recording.pictures[name] = Stills(len(array), partial(_read_pictures, array))
    elif array.dtype.kind in _NUMERIC_KINDS and recording.admits(name, int(np.prod(array.shape[1:]))):
        limits.check_length(len(array), limits.MOST_SAMPLES)
        limits.check_record(f"'{name}'", array.nbytes)
        recording.add_numbers(name, array[:])


def _add_scalar(recording: Recording, name: str, scalar: h5py.Dataset) -> None:
    if h5py.check_string_dtype(scalar.dtype):
        recording.texts[name] = text(scalar[()])
    elif scalar.dtype.kind in _NUMERIC_KINDS and scalar.shape is not None:  # an empty one has no shape
        recording.add_numbers(name, np.array([scalar[()]]))


def _holds_pictures(array: h5py.Dataset, may_be_jpeg: bool) -> bool:
    """Tell whether an array holds RGB or RGBA pixels, or image files. Pixels are checked for their size."""
    if array.ndim == RAW_PICTURES_NDIM:
        _, height, width, channels = array.shape
        if array.dtype != np.uint8 or channels not in (3, 4):
            return False
        limits.check_picture(width, height)
        return True
    if array.ndim == 2:
        return may_be_jpeg and array.dtype == np.uint8
    holds_bytes = array.ndim == 1 and array.dtype.kind in _BYTES_KINDS
    return holds_bytes and len(array) > 0 and _is_image_file(array[0])


def _is_image_file(row: Any) -> bool:
    return isinstance(row, bytes | np.ndarray) and bytes(row[:3]) in _IMAGE_SIGNATURES


def _read_pictures(array: h5py.Dataset) -> Iterator[np.ndarray | bytes]:
    """Yield each picture as uint8 [height, width, 3], or as the bytes of its file."""
    rows_per_read = array.chunks[0] if array.chunks else 1  # or each chunk would be unzipped many times
    limits.check_record(f"a chunk of '{array.name}'", rows_per_read * array.nbytes // max(len(array), 1))
    for start in range(0, len(array), rows_per_read):
        for row in array[start : start + rows_per_read]:
            if array.ndim == RAW_PICTURES_NDIM:
                yield row[..., :3]  # without any alpha channel
            elif isinstance(row, np.generic):
                yield row.tobytes()
            else:
                yield bytes(row)


def drop_last_row(recording: Recording, *prefixes: str, rows: int) -> None:
    """Drop the observation that follows the last of `rows` actions, from the streams with these prefixes."""
    for name, values in recording.numbers.items():
        if name.startswith(prefixes) and len(values) == rows + 1:
            recording.numbers[name] = values[:rows]
    for name, footage in recording.pictures.items():
        if name.startswith(prefixes) and len(footage) == rows + 1 and isinstance(footage, Stills):
            recording.pictures[name] = footage.first(rows)
