"""This module finds ROS 2 and ROS 1 bags, and opens them without ROS."""

import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from embodia.datasets.episode import BadEpisode
from embodia.datasets.readers import Entry, Reader, ros1_files, ros_bag, ros_storage, ros_types
from embodia.datasets.recording import Recording
from embodia.errors import StandIn
from embodia.platform.storage import Source
from embodia.platform.storage.source import beside

_SUFFIXES = (".mcap", ".db3", ".mcap.zstd", ".db3.zstd")
_METADATA = "metadata.yaml"
_LARGEST_METADATA_MB = 2  # a thousand topics take less, and YAML is slow to parse


class Ros2Reader(Reader):
    """This reader takes one bag for each episode. A bag may be split into several storage files.

    An entry's files are the bag's metadata if it has any, its storage files, and the source's .msg files.
    """

    @staticmethod
    def recognises(source: Source) -> bool:
        if source.ending(*ros1_files.SUFFIXES):
            return True
        names = source.ending(*_SUFFIXES)
        if not names:
            return False
        if not names[0].endswith(".mcap") or source.called(_METADATA):
            return True
        return _has_ros_profile(source, names)  # other formats use bare MCAP files too

    def episodes(self) -> Iterator[Entry]:
        metadata_files = set(self.source.called(_METADATA))
        storage_files_by_bag = defaultdict(list)
        for name in self.source.ending(*_SUFFIXES):
            metadata_file = beside(name, _METADATA)
            shares_a_bag = metadata_file in metadata_files or self._is_named_after_folder(name)
            storage_files_by_bag[metadata_file if shares_a_bag else name].append(name)
        definition_files = ros_types.definition_files(self.source)
        for bag, storage_files in storage_files_by_bag.items():
            if bag in metadata_files:
                yield Entry((bag, *storage_files, *definition_files))
            else:
                yield Entry((*storage_files, *definition_files))
        # A converted copy is named after its ROS 1 bag, and the episode must not be read twice.
        copies = {
            str(path).removesuffix(".mcap")
            for name in self.source.ending(*_SUFFIXES)
            for path in (PurePosixPath(name), PurePosixPath(name).parent)
        }
        names = [
            name
            for name in self.source.ending(*ros1_files.SUFFIXES)
            if name.removesuffix(".bag") not in copies
        ]
        yield from map(Entry, ros1_files.recordings(self.source, names))

    @contextmanager
    def open(self, entry: Entry) -> Iterator[Recording]:
        definition_files = [name for name in entry.files if name.endswith(".msg")]
        definitions = ros_types.read_definitions(self.source, definition_files)
        metadata, storage_files = self._read_metadata(entry)
        with ExitStack() as stack:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="embodia-")))
            # File by file: given a folder, rosbags skips topics whose QoS text differs from the metadata's.
            files = [
                stack.enter_context(ros_storage.open_file(self.source, name, scratch / str(index)))
                for index, name in enumerate(storage_files)
            ]
            compressed_messages = str(metadata.get("compression_mode", "")).lower() == "message"
            recording = ros_bag.read(ros_storage.Bag(files, definitions, compressed_messages), scratch)
            if len(files) > 1 and entry.file.lower().endswith(ros1_files.SUFFIXES):
                recording.notes.append("Numbered .bag files with no pause between them are read as one bag.")
            for topic in metadata.get("topics_with_message_count", []):
                recording.messages.setdefault(topic["topic_metadata"]["name"], 0)
            count = sum(recording.messages.values())
            if count < metadata.get("message_count", 0):
                raise BadEpisode(
                    f"it is truncated: it holds {count} of {metadata['message_count']} messages."
                )
            yield recording

    def _is_named_after_folder(self, name: str) -> bool:
        """Tell whether a file is <folder>/<folder>_<n>.

        An interrupted recording has no metadata, and only these names show that its files are one bag.
        """
        folder = self.source.locate(name).split("/")[-2]
        return bool(re.fullmatch(rf"{re.escape(folder)}_\d+\..*", PurePosixPath(name).name))

    def _read_metadata(self, entry: Entry) -> tuple[dict[str, Any], list[str]]:
        """Return the bag's metadata, which may be empty, and its storage files in the order to read them."""
        present = [name for name in entry.files if name.lower().endswith(_SUFFIXES + ros1_files.SUFFIXES)]
        if not entry.file.endswith(_METADATA):
            return {}, present
        size, _ = self.source.stamp(entry.file)
        if size > _LARGEST_METADATA_MB * 1e6:
            raise BadEpisode(
                f"it takes {size / 1e6:.0f} MB, over the limit of {_LARGEST_METADATA_MB} MB. "
                "`ros2 bag reindex` writes it again."
            )
        document = yaml.safe_load(self.source.read(entry.file))
        if not document:
            return {}, present
        metadata = document["rosbag2_bagfile_information"]
        listed = [beside(entry.file, PurePosixPath(path).name) for path in metadata["relative_file_paths"]]
        for name in listed:
            if name not in present:
                raise BadEpisode(f"it lists the file {name}, which is missing.")
        return metadata, listed


def _has_ros_profile(source: Source, names: list[str]) -> bool:
    """Tell whether the first of these files that starts as MCAP does says that it is from ROS."""
    for name in names:
        try:
            with source.open(name, read_ahead=False) as file:
                profile = ros_storage.mcap_profile(file)
        except StandIn:
            continue
        if profile is not None:
            return profile in ros_storage.ROS_PROFILES
    return False
