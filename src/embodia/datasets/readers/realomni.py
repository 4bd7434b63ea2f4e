"""RealOmni's MCAP files: one episode each of a person who holds two grippers. robot0 is the left hand."""

import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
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
from embodia.datasets.readers import Entry, Reader
from embodia.datasets.recording import TASK, Recording
from embodia.datasets.video.clip import Clip
from embodia.platform.storage import Source

_TOPIC = re.compile(
    r"/robot\d/(sensor/(camera\d/compressed|magnetic_encoder|imu)|vio/eef_pose|annotation_v2)"
)
_NOT_A_TASK = re.compile(r"[\d\W_]*|\[?stage[ _]?\d+\]?", re.IGNORECASE)
_STAGE = re.compile(r"\s*\[stage ?\d+\]", re.IGNORECASE)
_UNIT_START = re.compile(b"\x00\x00\x01(.)", re.DOTALL)
_SLICE, _KEYFRAME, _SEQUENCE_SETTINGS = 1, 5, 7  # H.264's unit types
_MESSAGES_SNIFFED = 200


class RealOmniReader(Reader):
    @staticmethod
    def recognises(source: Source) -> bool:
        for name in source.ending(".mcap"):
            try:
                with reading(), source.open(name) as file:
                    for _, channel, _ in islice(_messages(file), _MESSAGES_SNIFFED):
                        if channel.message_encoding != "protobuf" or _TOPIC.fullmatch(channel.topic):
                            return channel.message_encoding == "protobuf"
                return False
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
    """In the order of the file, which needs no index and holds one chunk at a time."""
    reader = NonSeekingReader(file, validate_crcs=True, record_size_limit=limits.LARGEST_RECORD)
    return reader.iter_messages(log_time_order=False)


def _read(file: BinaryIO, scratch: Path) -> Recording:
    """One pass. Each camera's H.264 goes to a scratch file, from its first keyframe on."""
    recording, factory, decoders = Recording(), DecoderFactory(), {}
    rows: dict[str, list[list[float]]] = defaultdict(list)
    stamps: dict[str, list[tuple[int, int]]] = defaultdict(list)  # the header's time, and the log's
    spools: dict[str, Any] = {}
    with ExitStack() as stack:
        for schema, channel, record in _messages(file):
            topic = channel.topic
            recording.messages[topic] = recording.messages.get(topic, 0) + 1
            if not _TOPIC.fullmatch(topic):
                continue
            if channel.id not in decoders:
                decoders[channel.id] = factory.decoder_for(channel.message_encoding, schema)
            message = decoders[channel.id](record.data)  # type: ignore[misc]
            if topic.endswith("compressed"):
                data = message.data
                units = {match[1][0] & 31 for match in _UNIT_START.finditer(data)}
                if topic not in spools and _SEQUENCE_SETTINGS in units:
                    spools[topic] = stack.enter_context((scratch / str(len(spools))).open("wb"))
                if topic not in spools or (_SLICE in units and topic not in stamps):
                    continue
                spools[topic].write(data)
                if not units & {_SLICE, _KEYFRAME}:
                    continue
            elif topic.endswith("annotation_v2"):
                if TASK not in recording.texts and (text := _annotation(message)):
                    recording.texts[TASK] = text
                    recording.notes.append("The task is assumed to be the first sentence in annotation_v2.")
                continue
            elif row := _numbers(topic, message):
                rows[topic].append(row)
            else:
                continue
            stamps[topic].append((getattr(getattr(message, "header", None), "timestamp", 0), record.log_time))

    times = {topic: np.array(pairs, np.int64) for topic, pairs in stamps.items()}
    clock = 0 if all(pairs[:, 0].all() for pairs in times.values()) else 1
    start = min((pairs[:, clock].min() for pairs in times.values()), default=0)
    recording.times = {topic: (pairs[:, clock] - start) / 1e9 for topic, pairs in times.items()}
    recording.numbers = {topic: np.array(rows[topic]) for topic in sorted(rows)}
    for topic in sorted(name for name in recording.messages if name.endswith("compressed")):
        if topic not in times:
            recording.unusable[topic] = "it has no H.264 keyframe"
            continue
        recording.pictures[topic] = Clip(topic, partial(_open_spool, spools[topic].name))
        if len(recording.pictures[topic]) != len(times[topic]):
            raise BadEpisode(f"'{topic}' does not hold one frame in each message.")
    return recording


def _open_spool(name: str) -> BinaryIO:
    return Path(name).open("rb")


def _numbers(topic: str, message: Any) -> list[float] | None:
    def xyz(vector: Any) -> list[float]:
        return [vector.x, vector.y, vector.z]

    if topic.endswith("magnetic_encoder"):
        return [message.value]
    if topic.endswith("imu"):
        return xyz(message.angular_velocity) + xyz(message.linear_acceleration)
    if not getattr(message, "pose_valid", True):  # older files lack the field
        return None
    return [*xyz(message.pose.position), *xyz(message.pose.orientation), message.pose.orientation.w]


def _annotation(message: Any) -> str:
    """Its schema is not published, so this takes the first text at its top level that reads as a sentence."""
    texts = (value for _, value in message.ListFields() if isinstance(value, str))
    return next((text for text in texts if " " in text.strip() and text[0] not in "{["), "")


def _task_from_folders(path: str) -> str:
    folders = (folder for folder in reversed(path.split("/")[:-1]) if not _NOT_A_TASK.fullmatch(folder))
    return _STAGE.sub("", next(folders, "")).replace("_", " ")
