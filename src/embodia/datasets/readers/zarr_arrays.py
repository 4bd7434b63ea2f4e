"""This module opens the arrays of a zarr store, which is a folder or a zip file, without running its code."""

import json
import math
import os
import zipfile
from collections.abc import Iterator
from functools import cache
from itertools import product
from typing import Any

from embodia.datasets import limits
from embodia.datasets.episode import BadEpisode
from embodia.platform.storage import Source

_METADATA_FILES = ("zarr.json", ".zarray")  # of zarr's formats 3 and 2
_PICTURE_CODECS = ("jpegxl", "jpeg2k", "jpeg", "png")
# A store names the codecs that decode it, and some, such as pickle, run code. Only these are allowed.
_SAFE_CODECS = {
    *("blosc", "zstd", "zlib", "gzip", "bz2", "lzma", "lz4", "delta", "shuffle", "bitround", "quantize"),
    *("fixedscaleoffset", "crc32", "crc32c", "adler32", "fletcher32", "bytes", "transpose", "vlen-utf8"),
    "sharding_indexed",
    *(f"imagecodecs_{name}" for name in _PICTURE_CODECS),
}

_last_zip: dict[Any, zipfile.ZipFile] = {}


class Store:
    """A store is the files of one zarr group, in the folder `root` of a source or of a zip file."""

    def __init__(self, source: Source, root: str, archive: str | None = None) -> None:
        self._source = source
        self._root = root
        self._zip = open_zip(source, archive) if archive else None

    def holds(self, key: str) -> bool:
        """Tell whether the store has a file under this key."""
        if self._zip:
            return self._root + key in self._zip.NameToInfo
        return self._source.exists(self._root + key)

    def __getitem__(self, key: str) -> Any:
        """Return a file as one of zarr's buffers, or raise `KeyError`. This is how zarr reads the store."""
        from zarr.core.buffer.cpu import Buffer

        if not self.holds(key):
            raise KeyError(key)
        return Buffer.from_bytes(self._read(key))

    def array_paths(self, group: str) -> Iterator[str]:
        """Yield the path of each array in a group, at any depth."""
        if self._zip:
            prefix = f"{self._root}{group}/"
            names = (name for name in self._zip.NameToInfo if name.startswith(prefix))
            folders = (name.rpartition("/")[0] for name in names if name.endswith(_METADATA_FILES))
            paths = sorted(folder.removeprefix(self._root) for folder in folders)
            yield from filter(self._metadata, paths)
            return
        for folder in self._source.folders(f"{self._root}{group}"):
            path = f"{group}/{folder}"
            if self._metadata(path):
                yield path
            else:
                yield from self.array_paths(path)

    def array(self, path: str) -> Any:
        """Return the zarr array at `path`. Raise `BadEpisode` if it is unsafe or too large."""
        import zarr
        from zarr.storage import MemoryStore

        metadata = self._metadata(path)
        if metadata is None:
            raise BadEpisode(f"{path}/.zarray is missing. Copy the store again, with its hidden files.")
        unsafe = sorted(set(_codec_names(metadata)) - _SAFE_CODECS)
        if unsafe:
            raise BadEpisode(f"its codec, {unsafe[0]}, is unknown or could run code. Save it with Blosc.")
        _register_picture_codecs()
        files: Any = self
        array = zarr.open_array(
            MemoryStore(files, read_only=True), path=path, mode="r", zarr_format=metadata["zarr_format"]
        )
        limits.check_record("each of its chunks", math.prod(file_shape(array)) * array.dtype.itemsize)
        return array

    def leaves_out_zeros(self, path: str) -> bool:
        """Tell whether an array's writer was zarr 3, which stores no chunk that holds only the fill value.

        Zarr 2 stores every chunk. Unlike zarr 3, it writes no .zattrs for an array without attributes.
        """
        return self.holds(f"{path}/zarr.json") or self.holds(f"{path}/.zattrs")

    def _metadata(self, path: str) -> dict[str, Any] | None:
        """Return the metadata of the array at `path`, or None if no array is there."""
        for key in (f"{path}/{name}" for name in _METADATA_FILES):
            if self.holds(key):
                metadata = json.loads(self._read(key))
                return metadata if "shape" in metadata else None
        return None

    def _read(self, key: str) -> bytes:
        if not self._zip:
            return self._source.read(self._root + key)
        limits.check_record(key, self._zip.getinfo(self._root + key).file_size)
        return self._zip.read(self._root + key)


def open_zip(source: Source, name: str) -> zipfile.ZipFile:
    """Return an open zip file. The last one stays open, as UMI's index takes seconds to read."""
    identity = (source.locate(name), source.stamp(name), os.getpid())  # forks must not share its position
    if identity not in _last_zip:
        _last_zip.clear()
        _last_zip[identity] = zipfile.ZipFile(source.open(name))
    return _last_zip[identity]


def file_shape(array: Any) -> tuple[int, ...]:
    """Return the shape of the part of an array that one file holds, which is a shard or else a chunk."""
    return array.shards or array.chunks


def chunk_keys(array: Any, start: int, end: int) -> list[str]:
    """Return the keys of the files that hold an array's rows from `start` up to `end`."""
    rows, *others = file_shape(array)
    ranges = [range(start // rows, math.ceil(end / rows))]
    ranges += [range(math.ceil(size / step)) for size, step in zip(array.shape[1:], others, strict=True)]
    if math.prod(map(len, ranges)) > limits.MOST_FRAMES:
        raise BadEpisode(f"an episode has over {limits.MOST_FRAMES:,} chunks of it. Save it in larger ones.")
    return [f"{array.path}/{array.metadata.encode_chunk_key(position)}" for position in product(*ranges)]


def _codec_names(metadata: dict[str, Any]) -> Iterator[str]:
    """Yield the name of each codec in an array's metadata, in either format, and of those within shards."""
    for codec in [metadata.get("compressor"), *(metadata.get("filters") or [])]:
        if codec:
            yield codec["id"]
    for codec in [*metadata.get("codecs", []), *metadata.get("index_codecs", [])]:
        yield codec["name"].removeprefix("numcodecs.")
        yield from _codec_names(codec.get("configuration", {}))


@cache
def _register_picture_codecs() -> None:
    import imagecodecs.numcodecs
    import imagecodecs.zarr

    imagecodecs.numcodecs.register_codecs(_PICTURE_CODECS, verbose=False)
    imagecodecs.zarr.register_codecs(_PICTURE_CODECS, verbose=False)
