"""This module turns the messages of an open ROS 2 bag into streams that share one clock."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import zstandard
from rosbags import rosbag2
from rosbags.serde import SerdeError

from embodia.datasets import limits
from embodia.datasets.pictures import Stills
from embodia.datasets.readers import ros_messages, ros_types
from embodia.datasets.recording import Recording

_LOG_TYPES = ("rcl_interfaces/", "rosbag2_interfaces/")  # these messages are counted, and not read
_SAME_CLOCK_NS = 0.5e9  # two topics' headers share a clock if their delays differ by less than this

# The columns of a topic's timestamps, which are in nanoseconds.
_ARRIVAL_TIME = 0
_HEADER_TIME = 1


@dataclass
class _Samples:
    """This class gathers those rows of a stream that came with the same column names."""

    rows: list[np.ndarray] = field(default_factory=list)
    message_indexes: list[int] = field(default_factory=list)  # for each row, among its topic's messages


type _SamplesByLabels = dict[tuple[str, ...], _Samples]


class Bag:
    """A bag is the open storage files of one episode, with what it takes to decode their messages."""

    def __init__(
        self, readers: list[rosbag2.Reader], definitions: ros_types.Definitions, compressed_messages: bool
    ) -> None:
        self._readers = readers
        self._definitions = definitions
        self._compressed_messages = compressed_messages

    def messages(self, topic: str | None = None) -> Iterator[tuple[Any, int, Any]]:
        """Yield the connection, arrival time in nanoseconds and content of each message, or of one topic's.

        The content is None for a log message, and for one that cannot be decoded.
        """
        for reader in self._readers:
            connections = [
                connection for connection in reader.connections if topic in (None, connection.topic)
            ]
            if not connections:
                continue  # rosbags would take an empty list to mean all of them
            decoders = {
                connection.id: ros_types.decoder(connection, self._definitions)
                for connection in connections
                if not connection.msgtype.startswith(_LOG_TYPES)
            }
            for connection, arrival_time, data in reader.messages(connections):
                yield connection, arrival_time, self._decode(decoders.get(connection.id), data)

    def pictures(self, topic: str) -> Iterator[np.ndarray | bytes]:
        """Read the bag again, for the pictures of one camera."""
        return (ros_messages.picture(message) for _, _, message in self.messages(topic))

    def _decode(self, decoder: Callable[[bytes], Any] | None, data: bytes) -> Any:
        if decoder is None:
            return None
        if self._compressed_messages:
            data = zstandard.decompress(data, limits.LARGEST_RECORD)
        try:
            return decoder(data)
        except SerdeError:  # an old bag's type may differ from today's of that name
            return None


def read(bag: Bag) -> Recording:
    """Read everything but the pictures' pixels, which are read later while the bag is still open."""
    recording = Recording()
    stamps: dict[str, list[tuple[int, int]]] = defaultdict(list)
    streams: dict[tuple[str, str], _SamplesByLabels] = defaultdict(lambda: defaultdict(_Samples))
    cameras = set()
    for connection, arrival_time, message in bag.messages():
        topic = connection.topic
        recording.messages[topic] = recording.messages.get(topic, 0) + 1
        limits.check_length(recording.messages[topic], limits.MOST_SAMPLES)
        if message is None:
            if not connection.msgtype.startswith(_LOG_TYPES):
                recording.unusable[topic] = (
                    f"its type is not defined, or does not fit; put {connection.msgtype}.msg, and the "
                    "files of the types within it, in the source's folder"
                )
            continue
        message_index = len(stamps[topic])
        stamps[topic].append((arrival_time, ros_messages.header_time(message)))
        if connection.msgtype in ros_messages.IMAGE_TYPES:
            cameras.add(topic)
            reason = ros_messages.why_no_picture(message)
            if reason:
                recording.unusable[topic] = reason
            continue
        for name, value, labels in ros_messages.fields(message, topic):
            if isinstance(value, str):
                recording.texts[name] = recording.texts.get(name) or value
            elif recording.admits(name, len(value)):
                samples = streams[topic, name][labels]
                samples.rows.append(value.copy())  # a view would keep its whole message alive
                samples.message_indexes.append(message_index)

    times = _seconds_on_one_clock({topic: np.array(pairs, np.int64) for topic, pairs in stamps.items()})
    for topic in sorted(cameras - recording.unusable.keys()):
        recording.pictures[topic] = Stills(len(times[topic]), partial(bag.pictures, topic))
        recording.times[topic] = times[topic]
    for topic, name in sorted(streams):
        if topic not in recording.unusable:
            _add_stream(recording, name, streams[topic, name], times[topic])
    return recording


def _seconds_on_one_clock(stamps: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Turn each topic's stamps, [messages, 2], into seconds since the first message of any topic.

    The headers' clock is used if any topic has one that runs. It may be a simulator's.
    """
    stamped = {topic: pairs for topic, pairs in stamps.items() if _header_clock_runs(pairs)}
    if stamped:
        times = _on_header_clock(stamps, stamped)
    else:
        times = {topic: pairs[:, _ARRIVAL_TIME] for topic, pairs in stamps.items()}
    start = min((nanoseconds.min() for nanoseconds in times.values()), default=0)
    return {topic: (nanoseconds - start) / 1e9 for topic, nanoseconds in times.items()}


def _header_clock_runs(stamps: np.ndarray) -> bool:
    """Tell whether every header has a time, and the times are not all the same."""
    header_times = stamps[:, _HEADER_TIME]
    return bool(header_times.all() and np.ptp(header_times) > 0)


def _delays(stamps: np.ndarray) -> np.ndarray:
    """Return how long after its header's time each message arrived."""
    return stamps[:, _ARRIVAL_TIME] - stamps[:, _HEADER_TIME]


def _on_header_clock(stamps: dict[str, np.ndarray], stamped: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return each topic's times in nanoseconds, on the header clock of the busiest `stamped` topic.

    The topics that share that clock keep their headers' times, and the least delayed of them is the
    reference. Any other message gets its arrival time, less the delay of the reference's latest message.
    """
    median_delays = {topic: np.median(_delays(pairs)) for topic, pairs in stamped.items()}
    busiest = max(stamped, key=lambda topic: len(stamped[topic]))
    on_clock = [
        topic
        for topic, delay in median_delays.items()
        if abs(delay - median_delays[busiest]) < _SAME_CLOCK_NS
    ]
    reference = stamped[min(on_clock, key=lambda topic: median_delays[topic])]
    reference_delays = _delays(reference)
    times = {}
    for topic, pairs in stamps.items():
        if topic in on_clock:
            times[topic] = pairs[:, _HEADER_TIME]
        else:
            arrivals = pairs[:, _ARRIVAL_TIME]
            latest = np.searchsorted(reference[:, _ARRIVAL_TIME], arrivals, side="right") - 1
            times[topic] = arrivals - reference_delays[np.maximum(latest, 0)]
    return times


def _add_stream(recording: Recording, name: str, groups: _SamplesByLabels, topic_times: np.ndarray) -> None:
    """Add one field of a topic as a stream, with the times of the messages that had the field."""
    has_ragged_rows = any(len(set(map(len, samples.rows))) > 1 for samples in groups.values())
    is_partly_unnamed = () in groups and len(groups) > 1
    if has_ragged_rows or is_partly_unnamed:
        recording.unusable[name] = "its messages differ in length"
        return
    message_indexes = np.sort(np.concatenate([samples.message_indexes for samples in groups.values()]))
    recording.times[name] = topic_times[message_indexes]
    labels = list(dict.fromkeys(chain.from_iterable(groups)))
    if labels:
        recording.labels[name] = labels
    if len(groups) == 1:
        [samples] = groups.values()
        recording.numbers[name] = np.stack(samples.rows)
    else:
        recording.numbers[name] = _merge(groups, labels, message_indexes, recording.times[name])


def _merge(
    groups: _SamplesByLabels, labels: list[str], message_indexes: np.ndarray, times: np.ndarray
) -> np.ndarray:
    """Return [messages, labels] for a topic that several nodes share, each with its own joints or order.

    A column that a message lacks is interpolated in time from the messages that have it.
    """
    table = np.zeros((len(message_indexes), len(labels)))
    known = np.zeros(table.shape, bool)
    for group_labels, samples in groups.items():
        rows = np.searchsorted(message_indexes, samples.message_indexes)
        columns = [labels.index(label) for label in group_labels]
        cells = np.ix_(rows, columns)
        table[cells] = np.stack(samples.rows)
        known[cells] = True
    for column, is_known in zip(table.T, known.T, strict=True):
        known_times, first_at_time = np.unique(times[is_known], return_index=True)
        column[~is_known] = np.interp(times[~is_known], known_times, column[is_known][first_at_time])
    return table
