"""This module holds what the readers of HDF5 formats share."""

import gc
import json
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from itertools import islice
from typing import Any

import h5py
import numpy as np

from embodia.datasets import limits
from embodia.datasets.episode import BadEpisode, reading
from embodia.datasets.pictures import Stills
from embodia.datasets.readers import episodes_to_probe, hdf5_pictures
from embodia.datasets.recording import Recording
from embodia.platform.storage import Source

SUFFIXES = (".h5", ".hdf5")
RAW_PICTURES_NDIM = hdf5_pictures.RAW_PICTURES_NDIM

_NUMERIC_KINDS = "biuf"  # NumPy's codes for booleans, integers, unsigned integers and floats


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
        return
    if array.ndim == 0:
        _add_scalar(recording, name, array)
        return
    try:
        footage = hdf5_pictures.footage(name, array, may_be_jpeg)
    except hdf5_pictures.NotRgb as error:
        recording.unusable[name] = str(error)
        return
    if footage is not None:
        recording.pictures[name] = footage
    elif array.dtype.kind in _NUMERIC_KINDS and recording.admits(name, int(np.prod(array.shape[1:]))):
        limits.check_length(len(array), limits.MOST_SAMPLES)
        limits.check_record(f"'{name}'", array.nbytes)
        recording.add_numbers(name, array[:])


def _add_scalar(recording: Recording, name: str, scalar: h5py.Dataset) -> None:
    if h5py.check_string_dtype(scalar.dtype):
        recording.texts[name] = text(scalar[()])
    elif scalar.dtype.kind in _NUMERIC_KINDS and scalar.shape is not None:  # an empty one has no shape
        recording.add_numbers(name, np.array([scalar[()]]))


def drop_last_row(recording: Recording, *prefixes: str, rows: int) -> None:
    """Drop the observation that follows the last of `rows` actions, from the streams with these prefixes."""
    for name, values in recording.numbers.items():
        if name.startswith(prefixes) and len(values) == rows + 1:
            recording.numbers[name] = values[:rows]
    for name, footage in recording.pictures.items():
        if name.startswith(prefixes) and len(footage) == rows + 1 and isinstance(footage, Stills):
            recording.pictures[name] = footage.first(rows)
