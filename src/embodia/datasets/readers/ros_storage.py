"""This module opens the storage files of a bag, in any of ROS's formats, and decodes their messages."""

import io
import shutil
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

import zstandard
from mcap.reader import NonSeekingReader
from rosbags import rosbag1, rosbag2
from rosbags.interfaces import Connection, ConnectionExtRosbag1, MessageDefinition, MessageDefinitionFormat
from rosbags.serde import SerdeError
from rosbags.typesys.msg import normalize_msgtype

from embodia.datasets import limits
from embodia.datasets.episode import BadEpisode
from embodia.datasets.readers import ros1_files, ros_types
from embodia.datasets.readers.ros_messages import Unread
from embodia.platform.storage import Source

_MCAP_MAGIC = b"\x89MCAP0\r\n"  # at both ends of a file
# An MCAP file's header starts with its profile, after the magic, a 1-byte opcode and an 8-byte length.
_PROFILE_OFFSET = len(_MCAP_MAGIC) + 1 + 8
_ROS1_PROFILE = b"\x04\x00\x00\x00ros1"  # a string's length, and then the string
ROS_PROFILES = (_ROS1_PROFILE, b"\x04\x00\x00\x00ros2")

_LOG_TYPES = ("rcl_interfaces/", "rosbag2_interfaces/", "rosgraph_msgs/msg/Log")  # counted, and not read

type _Record = tuple[Connection, int, bytes]  # with the arrival time in nanoseconds


@dataclass(frozen=True)
class StorageFile:
    """A storage file is one open file of a bag."""

    records: Callable[[str | None], Iterator[_Record]]  # yields those of one topic, or of all for None
    is_ros1: bool


@dataclass(frozen=True)
class Bag:
    """A bag is the open storage files of one episode, with what it takes to decode their messages."""

    files: list[StorageFile]
    definitions: ros_types.Definitions
    compressed_messages: bool

    def messages(self, topic: str | None = None) -> Iterator[tuple[Connection, int, Any]]:
        """Yield the connection, arrival time in nanoseconds and content of each message, or of one topic's.

        The content is None for a log message, and `Unread` for one that cannot be decoded.
        """
        for file in self.files:
            decoders = {}
            for connection, arrival_time, data in file.records(topic):
                if connection.msgtype.startswith(_LOG_TYPES):
                    yield connection, arrival_time, None
                    continue
                if connection.id not in decoders:
                    decoders[connection.id] = ros_types.decoder(connection, self.definitions, file.is_ros1)
                yield connection, arrival_time, self._decode(connection, decoders[connection.id], data)

    def _decode(self, connection: Connection, decoder: Callable[[bytes], Any] | None, data: bytes) -> Any:
        advice = f"put {connection.msgtype}.msg, and the files of the types within it, in the source's folder"
        if decoder is None:
            return Unread(f"its type is not defined; {advice}")
        if self.compressed_messages:
            data = zstandard.decompress(data, limits.LARGEST_RECORD)
        try:
            return decoder(data)
        except SerdeError:
            if connection.msgdef.data:
                return Unread(f"a message is damaged, or does not fit the bag's own {connection.msgtype}")
            return Unread(f"a message is damaged, or its type has changed since the recording; {advice}")


@contextmanager
def open_file(source: Source, name: str, stem: Path) -> Iterator[StorageFile]:
    """Open a storage file, by way of the local path `stem` plus its suffix."""
    path = _fetch(source, name, stem)
    file_name = PurePosixPath(name).name
    if name.lower().endswith(ros1_files.SUFFIXES):
        with closing(_open_ros1(path, file_name)) as ros1_reader:
            yield StorageFile(partial(_records, ros1_reader), is_ros1=True)
        return
    if path.suffix == ".mcap":
        with path.open("rb") as file:
            profile = mcap_profile(file)
            if not _ends_with_magic(file):
                raise BadEpisode(
                    f"{file_name} is truncated. Copy it again; or if the recorder was cut off, "
                    "`mcap recover` saves what it holds."
                )
        if profile == _ROS1_PROFILE:
            yield StorageFile(partial(_ros1_mcap_records, path), is_ros1=True)
            return
    with rosbag2.Reader(path) as reader:
        yield StorageFile(partial(_records, reader), is_ros1=False)


def mcap_profile(file: BinaryIO) -> bytes | None:
    """Return the bytes of an MCAP file that hold a profile of ROS's, or None if it is no MCAP file."""
    size = _PROFILE_OFFSET + len(_ROS1_PROFILE)
    start = file.read(size)
    return start[_PROFILE_OFFSET:] if len(start) == size and start.startswith(_MCAP_MAGIC) else None


def _fetch(source: Source, name: str, stem: Path) -> Path:
    """Make a storage file available, uncompressed, at the local path `stem` plus its suffix.

    Even a local file needs this plain name, because SQLite interprets signs such as ? and # in a path.
    """
    path = stem.with_suffix(PurePosixPath(name.removesuffix(".zstd")).suffix.lower())
    if name.endswith(".zstd"):
        with source.open(name) as compressed, path.open("wb") as plain:
            shutil.copyfileobj(zstandard.ZstdDecompressor().stream_reader(compressed), plain)
    else:
        source.fetch(name, path)
    return path


def _ends_with_magic(mcap: BinaryIO) -> bool:
    size = mcap.seek(0, io.SEEK_END)
    mcap.seek(max(size - len(_MCAP_MAGIC), 1))  # never 0, where the opening magic would match
    return mcap.read() == _MCAP_MAGIC


def _open_ros1(path: Path, file_name: str) -> rosbag1.Reader:
    reader = rosbag1.Reader(path)
    try:
        reader.open()
    except rosbag1.ReaderError as error:
        if "not indexed" in str(error):
            raise BadEpisode(
                f"{file_name} is a ROS 1 bag without an index: its recorder is still running, or was cut "
                "off. `rosbag reindex` saves what it holds."
            ) from error
        if "not supported" in str(error):  # an encryption, or a version from before 2010
            raise BadEpisode(
                f"{file_name} is a ROS 1 bag that cannot be read. {error} `rosbag filter` makes a plain copy."
            ) from error
        raise
    return reader


def _records(reader: rosbag1.Reader | rosbag2.Reader, topic: str | None) -> Iterator[_Record]:
    connections = [connection for connection in reader.connections if topic in (None, connection.topic)]
    if connections:  # rosbags would take an empty list to mean all of them
        yield from reader.messages(connections)


def _ros1_mcap_records(path: Path, topic: str | None) -> Iterator[_Record]:
    """Read ROS 1 messages from an MCAP file, which rosbags refuses."""
    connections = {}
    with path.open("rb") as file:
        reader = NonSeekingReader(file, validate_crcs=True, record_size_limit=limits.LARGEST_RECORD)
        for schema, channel, record in reader.iter_messages(topic, log_time_order=False):
            if channel.id not in connections:
                text = schema.data.decode(errors="replace") if schema else ""
                connections[channel.id] = Connection(
                    id=channel.id,
                    topic=channel.topic,
                    msgtype=normalize_msgtype(schema.name if schema else "unknown/Unknown"),
                    msgdef=MessageDefinition(MessageDefinitionFormat.MSG, text),
                    digest="",
                    msgcount=0,
                    ext=ConnectionExtRosbag1(None, None),
                    owner=None,
                )
            yield connections[channel.id], record.log_time, record.data
