"""This module reads RealOmni's MCAP files, in which a person holds two grippers. robot0 is the left hand."""

import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from mcap.exceptions import EndOfFile
from mcap.reader import NonSeekingReader
from mcap_protobuf.decoder import DecoderFactory

from embodia.datasets import limits
from embodia.datasets.card import Card, load_card
from embodia.datasets.episode import BadEpisode, reading
from embodia.datasets.readers import Entry, Reader, realomni_annotation
from embodia.datasets.readers.video_spool import H264, VideoSpool, codec_named
from embodia.datasets.recording import Recording
from embodia.platform.storage import Source

_KNOWN_TOPIC = re.compile(
    r"/robot\d/(sensor/(camera\d/compressed|magnetic_encoder|imu)|vio/eef_pose|annotation_v2)"
)
_DEVICE_TOPICS = ("camera_info", "robot_info", "system_info")  # every file has these, and no card needs them
_MESSAGES_TO_RECOGNISE = 200
_NOT_A_TASK = re.compile(r"[\d\W_]*|\[?stage[ _]?\d+\]?", re.IGNORECASE)  # a folder's number, or its stage
_STAGE_TAG = re.compile(r"\s*\[stage ?\d+\]", re.IGNORECASE)

# The columns of a topic's timestamps, which are in nanoseconds.
_HEADER_TIME = 0
_LOG_TIME = 1


class RealOmniReader(Reader):
    """This reader takes one MCAP file of protobuf messages for each episode."""

    @staticmethod
    def recognises(source: Source) -> bool:
        for name in source.ending(".mcap"):  # the first file that is not damaged decides
            try:
                with reading(), source.open(name) as file:
                    return _has_known_topic(file)
            except BadEpisode:
                continue
        return False

    def episodes(self) -> Iterator[Entry]:
        return (Entry((name,)) for name in self.source.ending(".mcap"))

    @contextmanager
    def open(self, entry: Entry) -> Iterator[Recording]:
        with tempfile.TemporaryDirectory(prefix="embodia-") as scratch:
            with self.source.open(entry.file) as file:
                try:
                    recording = _read(file, Path(scratch))
                except EndOfFile as error:
                    raise BadEpisode("the file is truncated. Copy it again.") from error
            recording.implied_task = _task_from_folders(self.source.locate(entry.file))
            yield recording

    def usual_card(self, first: Recording) -> Card | None:
        return load_card("realomni")


def _messages(file: BinaryIO) -> Iterator[Any]:
    """Iterate over the messages in file order, which needs no index and holds one chunk at a time."""
    reader = NonSeekingReader(file, validate_crcs=True, record_size_limit=limits.LARGEST_RECORD)
    return reader.iter_messages(log_time_order=False)


def _has_known_topic(file: BinaryIO) -> bool:
    """Tell whether one of RealOmni's topics comes early in the file, with only protobuf before it."""
    for _, channel, _ in islice(_messages(file), _MESSAGES_TO_RECOGNISE):
        if channel.message_encoding != "protobuf":
            return False
        if _KNOWN_TOPIC.fullmatch(channel.topic):
            return True
    return False


def _decoded_messages(file: BinaryIO, counts: dict[str, int]) -> Iterator[tuple[str, Any, int]]:
    """Yield the topic, content and log time of each message of a known topic, and count all in `counts`."""
    factory = DecoderFactory()
    decoders: dict[int, Any] = {}
    for schema, channel, record in _messages(file):
        topic = channel.topic
        counts[topic] = counts.get(topic, 0) + 1
        if not _KNOWN_TOPIC.fullmatch(topic):
            continue
        if channel.id not in decoders:
            decoders[channel.id] = factory.decoder_for(channel.message_encoding, schema)
        yield topic, decoders[channel.id](record.data), record.log_time


def _read(file: BinaryIO, scratch: Path) -> Recording:
    """Read the file once through. The recording's videos lie in `scratch`."""
    recording = Recording()
    rows: dict[str, list[list[float]]] = defaultdict(list)
    stamps: dict[str, list[tuple[int, int]]] = defaultdict(list)
    videos: dict[str, VideoSpool] = {}
    for topic, message, log_time in _decoded_messages(file, recording.messages):
        if topic.endswith("annotation_v2"):
            realomni_annotation.add_task(recording, message)
            realomni_annotation.add_subtasks(recording, message)
        elif _is_camera(topic):
            if topic not in videos:
                videos[topic] = VideoSpool(scratch, codec_named(getattr(message, "format", "")) or H264)
            if videos[topic].add(message.data):
                stamps[topic].append((_header_time(message), log_time))
        else:
            row = _sensor_row(topic, message)
            if row:
                rows[topic].append(row)
                stamps[topic].append((_header_time(message), log_time))

    recording.times = _seconds_from_start(stamps)
    recording.numbers = {topic: np.array(rows[topic]) for topic in sorted(rows)}
    for topic in sorted(videos):
        videos[topic].add_to(recording, topic)
    for topic in recording.messages:
        if not _KNOWN_TOPIC.fullmatch(topic) and not topic.endswith(_DEVICE_TOPICS):
            recording.unusable[topic] = "only RealOmni's cameras, poses, encoders and IMUs are read"
    return recording


def _is_camera(topic: str) -> bool:
    return topic.endswith("compressed")


def _header_time(message: Any) -> int:
    return getattr(getattr(message, "header", None), "timestamp", 0)


def _seconds_from_start(stamps: dict[str, list[tuple[int, int]]]) -> dict[str, np.ndarray]:
    """Return each topic's times by the headers' clock, or by the log's if any header lacks its time."""
    arrays = {topic: np.array(pairs, np.int64) for topic, pairs in stamps.items()}
    headers_have_times = all(pairs[:, _HEADER_TIME].all() for pairs in arrays.values())
    clock = _HEADER_TIME if headers_have_times else _LOG_TIME
    start = min((pairs[:, clock].min() for pairs in arrays.values()), default=0)
    return {topic: (pairs[:, clock] - start) / 1e9 for topic, pairs in arrays.items()}


def _sensor_row(topic: str, message: Any) -> list[float] | None:
    """Return the numbers of a gripper encoder, an IMU or a pose. A pose that is marked invalid has none."""
    if topic.endswith("magnetic_encoder"):
        return [message.value]
    if topic.endswith("imu"):
        return _xyz(message.angular_velocity) + _xyz(message.linear_acceleration)
    if not getattr(message, "pose_valid", True):  # older files lack the field
        return None
    return [*_xyz(message.pose.position), *_xyz(message.pose.orientation), message.pose.orientation.w]


def _xyz(vector: Any) -> list[float]:
    return [vector.x, vector.y, vector.z]


def _task_from_folders(path: str) -> str:
    """Return the name of the nearest folder above the file that is more than a number or a stage."""
    folders = (folder for folder in reversed(path.split("/")[:-1]) if not _NOT_A_TASK.fullmatch(folder))
    return _STAGE_TAG.sub("", next(folders, "")).replace("_", " ")
