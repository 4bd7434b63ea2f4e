"""This module finds ROS 2 bags, in MCAP or SQLite, and opens them without ROS."""

import io
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import yaml
import zstandard
from rosbags import rosbag2

from embodia.datasets.episode import BadEpisode
from embodia.datasets.readers import Entry, Reader, ros_bag, ros_types
from embodia.datasets.recording import Recording
from embodia.platform.storage import Source
from embodia.platform.storage.source import beside

_SUFFIXES = (".mcap", ".db3", ".mcap.zstd", ".db3.zstd")
_METADATA = "metadata.yaml"
_MCAP_MAGIC = b"\x89MCAP0\r\n"  # at both ends of a file
# An MCAP file's header starts with its profile, after the magic, a 1-byte opcode and an 8-byte length.
_PROFILE_OFFSET = len(_MCAP_MAGIC) + 1 + 8
_ROS2_PROFILE = b"\x04\x00\x00\x00ros2"  # a string's length, and then the string


class Ros2Reader(Reader):
    """This reader takes one bag for each episode. A bag may be split into several storage files.

    An entry's files are the bag's metadata if it has any, its storage files, and the source's .msg files.
    """

    @staticmethod
    def recognises(source: Source) -> bool:
        names = source.ending(*_SUFFIXES)
        if not names:
            return False
        if not names[0].endswith(".mcap") or source.called(_METADATA):
            return True
        return _has_ros2_profile(source, names)  # other formats use bare MCAP files too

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

    @contextmanager
    def open(self, entry: Entry) -> Iterator[Recording]:
        definition_files = [name for name in entry.files if name.endswith(".msg")]
        definitions = ros_types.read_definitions(self.source, definition_files)
        metadata, storage_files = self._read_metadata(entry)
        with ExitStack() as stack:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="embodia-")))
            # File by file: given a folder, rosbags skips topics whose QoS text differs from the metadata's.
            paths = [self._fetch(name, scratch / str(index)) for index, name in enumerate(storage_files)]
            readers = [stack.enter_context(rosbag2.Reader(path)) for path in paths]
            compressed_messages = str(metadata.get("compression_mode", "")).lower() == "message"
            recording = ros_bag.read(ros_bag.Bag(readers, definitions, compressed_messages))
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
        present = [name for name in entry.files if name.lower().endswith(_SUFFIXES)]
        document = yaml.safe_load(self.source.read(entry.file)) if entry.file.endswith(_METADATA) else None
        if not document:
            return {}, present
        metadata = document["rosbag2_bagfile_information"]
        listed = [beside(entry.file, PurePosixPath(path).name) for path in metadata["relative_file_paths"]]
        for name in listed:
            if name not in present:
                raise BadEpisode(f"it lists the file {name}, which is missing.")
        return metadata, listed

    def _fetch(self, name: str, stem: Path) -> Path:
        """Make a storage file available, uncompressed, at the local path `stem` plus its suffix.

        Even a local file needs this plain name, because SQLite interprets signs such as ? and # in a path.
        """
        path = stem.with_suffix(PurePosixPath(name.removesuffix(".zstd")).suffix.lower())
        if name.endswith(".zstd"):
            with self.source.open(name) as compressed, path.open("wb") as plain:
                shutil.copyfileobj(zstandard.ZstdDecompressor().stream_reader(compressed), plain)
        else:
            self.source.fetch(name, path)
        if path.suffix == ".mcap" and not _ends_with_magic(path):
            raise BadEpisode(
                f"{PurePosixPath(name).name} is truncated. Copy it again; or if the recorder was cut off, "
                "`mcap recover` saves what it holds."
            )
        return path


def _has_ros2_profile(source: Source, names: list[str]) -> bool:
    """Tell whether the first of these files that starts as MCAP does says that it is from ROS 2."""
    size = _PROFILE_OFFSET + len(_ROS2_PROFILE)
    for name in names:
        with source.open(name, read_ahead=False) as file:
            start = file.read(size)
        if len(start) == size and start.startswith(_MCAP_MAGIC):
            return start[_PROFILE_OFFSET:] == _ROS2_PROFILE
    return False


def _ends_with_magic(mcap: Path) -> bool:
    with mcap.open("rb") as file:
        size = file.seek(0, io.SEEK_END)
        file.seek(max(size - len(_MCAP_MAGIC), 1))  # never 0, where the opening magic would match
        return file.read() == _MCAP_MAGIC
