"""This module reads RLDS data sets as TensorFlow Datasets (TFDS) stores them."""

import math
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from itertools import islice
from typing import Any, BinaryIO

import numpy as np

from embodia.datasets.card import Card, load_card
from embodia.datasets.episode import BadEpisode
from embodia.datasets.pictures import Stills
from embodia.datasets.readers import Entry, Reader, droid_labels, tfrecord
from embodia.datasets.recording import Recording
from embodia.errors import InputError
from embodia.platform.storage import Source
from embodia.platform.storage.source import beside

_MOST_FOLDERS_SHOWN = 10


class RldsReader(Reader):
    """This reader takes one TFRecord record for each episode.

    An entry's key is the record's index in its shard, and its byte offset there, or None if that is unknown.
    """

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        info_files = _info_files(source)
        if len(info_files) > 1:
            folders = (source.locate(beside(name, "")) for name in info_files[:_MOST_FOLDERS_SHOWN])
            raise InputError(f"{source} holds several data sets. Give one of: {', '.join(folders)}.")
        [self._info_file] = info_files
        info = source.read_json(self._info_file)
        if info.get("fileFormat", "tfrecord") != "tfrecord":
            raise InputError(f"{source} is stored as {info['fileFormat']}. Get it as tfrecord.")
        self._shard_lengths = {
            split["name"]: list(map(int, split.get("shardLengths", []))) for split in info.get("splits", [])
        }
        feature_tree = source.read_json(beside(self._info_file, "features.json"))
        self._features = dict(_leaf_features(feature_tree))

    @staticmethod
    def recognises(source: Source) -> bool:
        return bool(_info_files(source))

    def episodes(self) -> Iterator[Entry]:
        for shard, listed in self._shards():
            if self.source.remote and listed is not None:  # finding each record would take a request
                for index in range(listed):
                    yield Entry((shard,), f"record {index}", (index, None))
                continue
            with self.source.open(shard, read_ahead=False) as file:
                offsets = list(tfrecord.record_offsets(file))
            for index, offset in enumerate(offsets):
                yield Entry((shard,), f"record {index}", (index, offset))
            if len(offsets) < (listed or 0):
                damage = f"the file is truncated: it holds {len(offsets)} of {listed} records. Copy it again."
                yield Entry((shard,), f"records from {len(offsets)}", damage=damage)

    @contextmanager
    def open(self, entry: Entry) -> Iterator[Recording]:
        index, offset = entry.key
        with self.source.open(entry.file, read_ahead=False) as file:
            if offset is None:
                offset = _find_record(file, _known_offsets(self.source.locate(entry.file)), index)
            example = tfrecord.read_example(file, offset)
        recording = Recording()
        for name, values in sorted(example.items()):  # a record lists them in any order
            _add_feature(recording, name, values, self._features.get(name, {}))
        recording.episode_id = droid_labels.episode_id(recording.texts.get("episode_metadata/file_path", ""))
        yield recording

    def usual_card(self, first: Recording) -> Card | None:
        is_droid = "steps/action_dict/joint_position" in first.numbers
        return load_card("droid") if is_droid else None

    def problems(self) -> list[str]:
        present = len(list(self._shards()))
        listed = sum(map(len, self._shard_lengths.values()))
        if present == listed:
            return []
        return [f"dataset_info.json lists {listed} shards, and {present} are here."]

    def _shards(self) -> Iterator[tuple[str, int | None]]:
        """Yield each shard that is present, with the number of records that is listed for it, if any.

        Users often hold only a few of the shards.
        """
        folder = re.escape(beside(self._info_file, ""))
        for split, lengths in self._shard_lengths.items():
            pattern = re.compile(rf"{folder}[^/]*-{re.escape(split)}\.tfrecord-(\d+)(?:-of-\d+)?")
            for match in filter(None, map(pattern.fullmatch, self.source.names)):
                shard_index = int(match[1])
                listed = lengths[shard_index] if shard_index < len(lengths) else None
                yield match[0], listed


def _info_files(source: Source) -> list[str]:
    """Return the dataset_info.json of each data set in the source.

    TFDS lays a data set out as <name>/<version>/, and users give any level of that, or a single shard.
    """
    candidates = source.called("dataset_info.json")
    if not candidates:
        shard_folders = dict.fromkeys(beside(name, "") for name in source.names if ".tfrecord" in name)
        candidates = [f"{folder}dataset_info.json" for folder in shard_folders]
    return [name for name in candidates if source.exists(beside(name, "features.json"))]


@lru_cache(maxsize=2)
def _known_offsets(shard: str) -> list[int]:
    """Return the record offsets found so far in a shard, as a cached list that `_find_record` extends.

    A worker takes a shard's records in turn, so each search goes on from where the last one ended.
    """
    return [0]


def _find_record(file: BinaryIO, known_offsets: list[int], index: int) -> int:
    """Return the byte offset of a record, extending `known_offsets` as far as that takes."""
    missing = max(index + 1 - len(known_offsets), 0)
    from_last_known = tfrecord.record_offsets(file, known_offsets[-1])
    known_offsets.extend(islice(from_last_known, 1, 1 + missing))
    if index >= len(known_offsets):
        raise BadEpisode("the file is truncated before this record. Copy it again.")
    return known_offsets[index]


def _leaf_features(node: dict[str, Any], name: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each leaf of the tree in features.json, under the name that a record gives it."""
    if "featuresDict" in node:
        for key, child in node["featuresDict"]["features"].items():
            yield from _leaf_features(child, f"{name}/{key}" if name else key)
    elif "sequence" in node:
        yield from _leaf_features(node["sequence"]["feature"], name)
    else:
        yield name, node


def _add_feature(recording: Recording, name: str, values: Sequence[Any], feature: dict[str, Any]) -> None:
    """Add a record's values as pictures, a text or numbers, whichever features.json declares them to be."""
    if feature.get("image", {}).get("dtype", "uint8") != "uint8":
        recording.unusable[name] = "it is a depth image"
    elif "image" in feature:
        recording.pictures[name] = Stills(len(values), partial(iter, values))
    elif "text" in feature or feature.get("tensor", {}).get("dtype") == "string":
        first_text = next((value for value in values if value), b"")
        recording.texts[name] = first_text.decode(errors="replace")
    elif "tensor" in feature:
        _add_tensor(recording, name, values, feature["tensor"])


def _add_tensor(recording: Recording, name: str, values: Sequence[Any], spec: dict[str, Any]) -> None:
    shape = [int(size) for size in spec.get("shape", {}).get("dimensions", [])]
    if min(shape, default=1) < 1 or not recording.admits(name, math.prod(shape)):
        recording.unusable.setdefault(name, "its size varies")
        return
    dtype = np.dtype(spec["dtype"])
    try:
        flat = _decode_tensor(values, spec.get("encoding", "none"), dtype, math.prod(shape))
        recording.add_numbers(name, flat.reshape(-1, *shape))
    except (ValueError, zlib.error):
        recording.unusable[name] = f"it does not have the shape {shape} that features.json gives"


def _decode_tensor(values: Sequence[Any], encoding: str, dtype: np.dtype, row_width: int) -> np.ndarray:
    """Return a tensor's rows end to end, from a list of numbers or from each row's raw or zipped bytes."""
    if encoding == "none":
        return np.array(values, np.float32 if dtype.kind == "f" else dtype)  # a float list holds only float32
    if encoding == "zlib":
        most_bytes = row_width * dtype.itemsize + 1  # one byte more shows a row that is too long
        values = [zlib.decompressobj().decompress(row, most_bytes) for row in values]
    return np.frombuffer(b"".join(values), dtype.newbyteorder("<"))
