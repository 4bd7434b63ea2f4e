"""This module reads RLDS data sets as TensorFlow Datasets (TFDS) stores them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import islice
from typing import BinaryIO

from embodia.datasets.card import Card, load_card
from embodia.datasets.episode import BadEpisode
from embodia.datasets.readers import Entry, Reader, droid_labels, rlds_features, tfrecord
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
        if "featuresDict" not in feature_tree:
            raise InputError(
                f"The features.json of {source} has no featuresDict. Write it again with a current TFDS."
            )
        self._features = dict(rlds_features.leaves(feature_tree))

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
        recording = rlds_features.to_recording(example, self._features)
        recording.episode_id = droid_labels.episode_id(recording.texts.get("episode_metadata/file_path", ""))
        yield recording

    def usual_card(self, first: Recording) -> Card | None:
        is_droid = "steps/action_dict/joint_position" in first.numbers
        return load_card("droid") if is_droid else None

    def problems(self) -> list[str]:
        present = {shard for shard, _ in self._shards()}
        listed = sum(map(len, self._shard_lengths.values()))
        problems = []
        if len(present) != listed:
            problems.append(f"dataset_info.json lists {listed} shards, and {len(present)} are here.")
        strays = [name for name in self.source.names if ".tfrecord" in name and name not in present]
        if strays:
            problems.append(
                f"Shards such as {strays[0]} are of no split in dataset_info.json, and are not read."
            )
        return problems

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
