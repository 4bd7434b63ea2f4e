"""RLDS as TensorFlow Datasets stores it: one TFRecord record for each episode."""

import math
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from itertools import islice
from typing import Any

import numpy as np

from embodia.datasets.card import Card, load_card
from embodia.datasets.episode import BadEpisode
from embodia.datasets.pictures import Stills
from embodia.datasets.readers import Entry, Reader, droid_labels, tfrecord
from embodia.datasets.recording import Recording
from embodia.errors import InputError
from embodia.platform.storage import Source
from embodia.platform.storage.source import beside


class RldsReader(Reader):
    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._info_file, *others = _info_files(source)
        if others:
            folders = (source.locate(beside(name, "")) for name in [self._info_file, *others][:10])
            raise InputError(f"{source} holds several data sets. Give one of: {', '.join(folders)}.")
        info = source.read_json(self._info_file)
        if info.get("fileFormat", "tfrecord") != "tfrecord":
            raise InputError(f"{source} is stored as {info['fileFormat']}. Get it as tfrecord.")
        self._splits = {s["name"]: list(map(int, s.get("shardLengths", []))) for s in info.get("splits", [])}
        self._features = dict(_leaves(source.read_json(beside(self._info_file, "features.json"))))

    @staticmethod
    def recognises(source: Source) -> bool:
        return bool(_info_files(source))

    def episodes(self) -> Iterator[Entry]:
        for shard, listed in self._shards():
            if self.source.remote and listed is not None:  # finding each record would take a request
                yield from (Entry((shard,), f"record {n}", (n, None)) for n in range(listed))
                continue
            with self.source.open(shard, read_ahead=False) as file:
                offsets = list(tfrecord.record_offsets(file))
            yield from (Entry((shard,), f"record {n}", (n, at)) for n, at in enumerate(offsets))
            if len(offsets) < (listed or 0):
                damage = f"the file is truncated: it holds {len(offsets)} of {listed} records. Copy it again."
                yield Entry((shard,), f"records from {len(offsets)}", damage=damage)

    @contextmanager
    def open(self, entry: Entry) -> Iterator[Recording]:
        number, offset = entry.key
        with self.source.open(entry.file, read_ahead=False) as file:
            if offset is None:
                offset = _find_record(file, _known_offsets(self.source.locate(entry.file)), number)
            example = tfrecord.read_example(file, offset)
        recording = Recording()
        for name, values in sorted(example.items()):  # a record lists them in any order
            feature = self._features.get(name, {})
            if feature.get("image", {}).get("dtype", "uint8") != "uint8":
                recording.unusable[name] = "it is a depth image"
            elif "image" in feature:
                recording.pictures[name] = Stills(len(values), partial(iter, values))
            elif "text" in feature or feature.get("tensor", {}).get("dtype") == "string":
                recording.texts[name] = next((value for value in values if value), b"").decode(
                    errors="replace"
                )
            elif "tensor" in feature:
                _add_tensor(recording, name, values, feature["tensor"])
        recording.episode_id = droid_labels.episode_id(recording.texts.get("episode_metadata/file_path", ""))
        yield recording

    def usual_card(self, first: Recording) -> Card | None:
        is_droid = "steps/action_dict/joint_position" in first.numbers
        return load_card("droid") if is_droid else None

    def problems(self) -> list[str]:
        held, listed = len(list(self._shards())), sum(map(len, self._splits.values()))
        return [f"dataset_info.json lists {listed} shards, and {held} are here."] if held != listed else []

    def _shards(self) -> Iterator[tuple[str, int | None]]:
        """With the number of records listed for each. Users often hold only a few of the shards."""
        folder = re.escape(beside(self._info_file, ""))
        for split, lengths in self._splits.items():
            pattern = re.compile(rf"{folder}[^/]*-{re.escape(split)}\.tfrecord-(\d+)(?:-of-\d+)?")
            for match in filter(None, map(pattern.fullmatch, self.source.names)):
                yield match[0], lengths[int(match[1])] if int(match[1]) < len(lengths) else None


def _info_files(source: Source) -> list[str]:
    """TFDS lays a data set out as <name>/<version>/, and users give any level of that, or one shard."""
    folders = dict.fromkeys(beside(name, "") for name in source.names if ".tfrecord" in name)
    found = source.called("dataset_info.json") or [f"{folder}dataset_info.json" for folder in folders]
    return [name for name in found if source.exists(beside(name, "features.json"))]


@lru_cache(maxsize=2)
def _known_offsets(shard: str) -> list[int]:
    """A worker takes a shard's records in turn, and goes on from the last one that it found."""
    return [0]


def _find_record(file: Any, known: list[int], number: int) -> int:
    known += islice(tfrecord.record_offsets(file, known[-1]), 1, max(number + 2 - len(known), 1))
    if number >= len(known):
        raise BadEpisode("the file is truncated before this record. Copy it again.")
    return known[number]


def _leaves(node: dict[str, Any], name: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    if "featuresDict" in node:
        for key, child in node["featuresDict"]["features"].items():
            yield from _leaves(child, f"{name}/{key}" if name else key)
    elif "sequence" in node:
        yield from _leaves(node["sequence"]["feature"], name)
    else:
        yield name, node


def _add_tensor(recording: Recording, name: str, values: Sequence[Any], spec: dict[str, Any]) -> None:
    shape = [int(size) for size in spec.get("shape", {}).get("dimensions", [])]
    if min(shape, default=1) < 1 or not recording.admits(name, math.prod(shape)):
        recording.unusable.setdefault(name, "its size varies")
        return
    dtype = np.dtype(spec["dtype"])
    encoding = spec.get("encoding", "none")
    try:
        if encoding == "none":
            flat = np.array(values, np.float32 if dtype.kind == "f" else dtype)  # all that a float list holds
        else:
            most = math.prod(shape) * dtype.itemsize + 1
            rows = (
                zlib.decompressobj().decompress(row, most) if encoding == "zlib" else row for row in values
            )
            flat = np.frombuffer(b"".join(rows), dtype.newbyteorder("<"))
        recording.add_numbers(name, flat.reshape(-1, *shape))
    except (ValueError, zlib.error):
        recording.unusable[name] = f"it does not have the shape {shape} that features.json gives"
