"""What the HDF5 formats share."""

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
from embodia.datasets.readers import looked_at
from embodia.datasets.recording import Recording
from embodia.platform.storage import Source

SUFFIXES = (".h5", ".hdf5")


@contextmanager
def open_file(source: Source, name: str) -> Iterator[h5py.File]:
    with (
        _without_collector() if source.remote else nullcontext(),
        source.open(name) as stream,
        h5py.File(stream, "r") as file,
    ):
        yield file


@contextmanager
def _without_collector() -> Iterator[None]:
    """h5py holds its lock while fsspec's thread reads. Freeing a handle there would wait for it for good."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@lru_cache(maxsize=1)
def top_names(source: Source) -> set[str]:
    """What lies at the top of the first files that open, which tells the formats apart."""

    def names(file_name: str) -> set[str]:
        try:
            with reading(), open_file(source, file_name) as file:
                return set(file)
        except BadEpisode:
            return set()

    return set().union(*islice(filter(None, map(names, source.ending(*SUFFIXES))), looked_at(source)))


def group(file: h5py.File, path: str) -> h5py.Group:
    """Follows no link, as one can lead to another file."""
    node = file
    for name in path.split("/"):
        if not isinstance(node.get(name, getlink=True), h5py.HardLink):
            raise BadEpisode(f"the file does not itself hold the group '{path}'.")
        node = node[name]
    return node


def text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def json_attribute(node: h5py.Group, name: str) -> dict[str, Any]:
    return json.loads(text(node.attrs.get(name, "{}")))


def read(root: h5py.Group, encoded: str | None = None) -> Recording:
    """Every array under `root`. Rows of bytes whose name starts with `encoded` are JPEG files."""
    recording = Recording()

    def visit(name: str, item: Any) -> None:
        if not isinstance(item, h5py.Dataset):
            return
        if item.external or item.is_virtual:
            recording.unusable[name] = "its values lie in another file"
        elif item.ndim == 0:
            if h5py.check_string_dtype(item.dtype):
                recording.texts[name] = text(item[()])
            elif item.dtype.kind in "biuf" and item.shape is not None:
                recording.add_numbers(name, np.array([item[()]]))
        elif _holds_pictures(item, bool(encoded and name.startswith(encoded))):
            recording.pictures[name] = Stills(len(item), partial(_pictures, item))
        elif item.dtype.kind in "biuf" and recording.admits(name, int(np.prod(item.shape[1:]))):
            limits.check_length(len(item), limits.MOST_SAMPLES)
            limits.check_record(f"'{name}'", item.nbytes)
            recording.add_numbers(name, item[:])

    root.visititems(visit)
    return recording


def _holds_pictures(item: h5py.Dataset, encoded: bool) -> bool:
    if item.ndim == 4 and item.dtype == np.uint8 and item.shape[3] in (3, 4):
        limits.check_picture(item.shape[2], item.shape[1])
        return True
    if item.ndim == 2:
        return encoded and item.dtype == np.uint8
    return item.ndim == 1 and item.dtype.kind in "SO" and len(item) > 0 and _is_image_file(item[0])


def _is_image_file(row: Any) -> bool:
    return isinstance(row, bytes | np.ndarray) and bytes(row[:3]) in (b"\xff\xd8\xff", b"\x89PN")


def _pictures(item: h5py.Dataset) -> Iterator[np.ndarray | bytes]:
    block = item.chunks[0] if item.chunks else 1  # or each chunk would be unzipped many times
    limits.check_record(f"a chunk of '{item.name}'", block * item.nbytes // max(len(item), 1))
    for start in range(0, len(item), block):
        for row in item[start : start + block]:
            yield (
                row[..., :3]
                if item.ndim == 4
                else row.tobytes()
                if isinstance(row, np.generic)
                else bytes(row)
            )


def drop_last_row(recording: Recording, *prefixes: str, rows: int) -> None:
    """For observations that go on one step after the last of `rows` actions."""
    for name, values in recording.numbers.items():
        if name.startswith(prefixes) and len(values) == rows + 1:
            recording.numbers[name] = values[:rows]
    for name, footage in recording.pictures.items():
        if name.startswith(prefixes) and len(footage) == rows + 1 and isinstance(footage, Stills):
            recording.pictures[name] = footage.first(rows)
