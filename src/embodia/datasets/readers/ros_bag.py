"""This module turns the messages of an open ROS bag into streams that share one clock."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from embodia.datasets import limits, timestamps
from embodia.datasets.pictures import Stills
from embodia.datasets.readers import ros_images, ros_messages, ros_times, ros_trajectories
from embodia.datasets.readers.ros_messages import Trajectory, Unread
from embodia.datasets.readers.ros_storage import Bag
from embodia.datasets.readers.video_spool import VideoSpool
from embodia.datasets.recording import Recording

_FARTHEST_START_NS = 60e9  # a trajectory's stamp that lies farther from its arrival is on another clock
_DISTANT_TARGET = 0.5  # seconds. Teleoperation sends targets that are nearer than this
_LOST_PACKET = 1.8  # a gap of this many times the median suggests that a packet of video was lost


@dataclass
class _Samples:
    """This class gathers those rows of a stream that came with the same column names."""

    rows: list[np.ndarray] = field(default_factory=list)
    message_indexes: list[int] = field(default_factory=list)  # for each row, among its topic's messages


type _SamplesByLabels = dict[tuple[str, ...], _Samples]


@dataclass
class _Topic:
    """This class gathers what one topic's messages hold."""

    stamps: list[tuple[int, int]] = field(default_factory=list)  # each message's arrival and header time
    streams: dict[str, _SamplesByLabels] = field(default_factory=dict)
    # These are the trajectories under each path, by the index of their message.
    trajectories: dict[str, dict[int, Trajectory]] = field(default_factory=dict)
    first_picture: Any = None  # the first message, if the topic is a camera
    video: VideoSpool | None = None

    @property
    def has_plans(self) -> bool:
        """Whether any trajectory has several points. Single points are ordinary commands."""
        trajectories = chain.from_iterable(by_index.values() for by_index in self.trajectories.values())
        return any(len(trajectory.points) > 1 for trajectory in trajectories)

    def add_row(self, recording: Recording, row: ros_messages.Row, message_index: int) -> None:
        name, values, labels = row
        if recording.admits(name, len(values)):
            samples = self.streams.setdefault(name, defaultdict(_Samples))[labels]
            samples.rows.append(values.copy())  # a view would keep its whole message alive
            samples.message_indexes.append(message_index)


def read(bag: Bag, scratch: Path) -> Recording:
    """Read everything but the pictures' pixels, which are read later from the open bag or from `scratch`."""
    recording = Recording()
    topics: dict[str, _Topic] = defaultdict(_Topic)
    for connection, arrival_time, message in bag.messages():
        name = connection.topic
        recording.messages[name] = recording.messages.get(name, 0) + 1
        limits.check_length(recording.messages[name], limits.MOST_SAMPLES)
        if message is None:
            continue
        if isinstance(message, Unread):
            recording.unusable[name] = message.reason
        elif not ros_images.is_camera(message):
            _take_fields(recording, name, topics[name], message)
            topics[name].stamps.append((arrival_time, ros_messages.header_time(message)))
        elif _take_picture(recording, name, topics[name], message, scratch):
            topics[name].stamps.append((arrival_time, ros_images.capture_time(message)))

    clock = _times_on_one_clock(recording, topics)
    start = min((nanoseconds.min() for nanoseconds in clock.values()), default=0)
    end = max((nanoseconds.max() for nanoseconds in clock.values()), default=0)
    for name, topic in sorted(topics.items()):
        if name in recording.unusable:
            continue
        times = (clock.get(name, np.empty(0)) - start) / 1e9
        if topic.first_picture is not None:
            _add_camera(recording, name, topic, times, bag)
        elif topic.has_plans:
            for path, trajectories in topic.trajectories.items():
                plans = [
                    _plan(trajectory, topic.stamps[index][0], int(clock[name][index]), int(start))
                    for index, trajectory in trajectories.items()
                ]
                ros_trajectories.add_streams(recording, path, plans, (end - start) / 1e9)
        else:
            _take_single_points(recording, topic)
        for stream in sorted(topic.streams):
            _add_stream(recording, stream, topic.streams[stream], times)
        if not any(stream == name or stream.startswith(f"{name}.") for stream in _stream_names(recording)):
            recording.unusable[name] = "its messages hold no number, single text or picture"
    return recording


def _stream_names(recording: Recording) -> Iterator[str]:
    return chain(recording.numbers, recording.pictures, recording.texts, recording.unusable)


def _take_fields(recording: Recording, name: str, topic: _Topic, message: Any) -> None:
    message_index = len(topic.stamps)
    for path, value, labels in ros_messages.fields(message, name):
        if isinstance(value, str):
            recording.texts[path] = recording.texts.get(path) or value
        elif isinstance(value, Unread):
            recording.unusable[path] = value.reason
        elif isinstance(value, Trajectory):
            topic.trajectories.setdefault(path, {})[message_index] = value
        else:
            topic.add_row(recording, (path, value, labels), message_index)


def _take_single_points(recording: Recording, topic: _Topic) -> None:
    """Take each trajectory's only point as the command from the moment at which it was sent."""
    for path, trajectories in topic.trajectories.items():
        points = [point for trajectory in trajectories.values() for point in trajectory.points]
        if any(ros_messages.time_from_start(point) > _DISTANT_TARGET for point in points):
            recording.notes.append(
                f"Each message of '{path}' has only one point. It counts as the command from the moment at "
                "which it is sent, and not from its time_from_start."
            )
        for message_index, trajectory in trajectories.items():
            for point in trajectory.points:
                for row in ros_messages.point_rows(trajectory, point, path):
                    topic.add_row(recording, row, message_index)


def _take_picture(recording: Recording, name: str, topic: _Topic, message: Any, scratch: Path) -> bool:
    """Check a camera's message, and tell whether it adds a picture."""
    if not len(message.data):  # drivers send such a message when they miss a frame
        return False
    reason = ros_images.why_no_picture(message)
    if reason:
        recording.unusable.setdefault(name, reason)
        return True
    codec = ros_images.codec(message)
    if topic.first_picture is None:
        topic.first_picture = message
        topic.video = VideoSpool(scratch, codec) if codec else None
    if codec != ros_images.codec(topic.first_picture):
        recording.unusable.setdefault(name, "its messages change from one codec to another")
    return topic.video.add(message.data.tobytes()) if topic.video else True


def _times_on_one_clock(recording: Recording, topics: dict[str, _Topic]) -> dict[str, np.ndarray]:
    """Return the times of each topic's messages in nanoseconds."""
    stamps = {}
    for name, topic in topics.items():
        if not topic.stamps:
            continue
        # A plan's header says when it is to start, and not when it was sent.
        pairs = [(arrival_time, 0) for arrival_time, _ in topic.stamps] if topic.has_plans else topic.stamps
        stamps[name] = np.array(pairs, np.int64)
        if ros_times.was_set_back(stamps[name]):
            recording.notes.append(f"The stamps of '{name}' run backwards, so it is timed by its arrival.")
    return ros_times.on_one_clock(stamps)


def _plan(trajectory: Trajectory, arrival_time: int, on_clock: int, origin: int) -> ros_trajectories.Plan:
    """Place a trajectory, given its arrival by the recorder's clock and by the bag's, in nanoseconds."""
    waits = [trajectory.stamp - time for time in (on_clock, arrival_time) if trajectory.stamp]
    wait = next((wait for wait in waits if abs(wait) < _FARTHEST_START_NS), 0)
    arrival = on_clock - origin
    return ros_trajectories.Plan(trajectory, start=(arrival + wait) / 1e9, arrival=arrival / 1e9)


def _add_camera(recording: Recording, name: str, topic: _Topic, times: np.ndarray, bag: Bag) -> None:
    recording.times[name] = times
    if topic.video:
        topic.video.add_to(recording, name)
        gaps = np.diff(recording.times[name])
        if len(gaps) and gaps.max() > _LOST_PACKET * np.median(gaps):
            recording.notes.append(
                f"The video '{name}' has gaps. If messages were lost, it is smeared up to the next keyframe."
            )
        return
    recording.pictures[name] = Stills(len(times), partial(_pictures, bag, name))
    if ros_images.names_no_order(topic.first_picture):
        recording.notes.append(
            f"'{name}' is {topic.first_picture.encoding}, which names no colour order. "
            "It is taken as BGR, unless the card says `colour: rgb`."
        )


def _pictures(bag: Bag, topic: str) -> Iterator[np.ndarray]:
    """Read the bag again, for the pictures of one camera."""
    return (ros_images.picture(message) for _, _, message in bag.messages(topic) if len(message.data))


def _add_stream(recording: Recording, name: str, groups: _SamplesByLabels, topic_times: np.ndarray) -> None:
    """Add one field of a topic as a stream, with the times of the messages that had the field."""
    if any(len(set(map(len, samples.rows))) > 1 for samples in groups.values()):
        recording.unusable[name] = "its messages differ in length"
        return
    if () in groups and len(groups) > 1:
        recording.unusable[name] = "some of its messages do not have a name for each value"
        return
    message_indexes = np.sort(np.concatenate([samples.message_indexes for samples in groups.values()]))
    recording.times[name] = topic_times[message_indexes]
    labels = list(dict.fromkeys(chain.from_iterable(groups)))
    if len(groups) == 1:
        [(own_labels, samples)] = groups.items()
        labels = list(own_labels)  # a name that is repeated must keep its place
        recording.numbers[name] = np.stack(samples.rows)
    elif recording.admits(name, len(labels)):
        recording.numbers[name], reported = _merge(groups, labels, message_indexes, recording.times[name])
        if not reported.all():
            recording.reported[name] = reported
    if labels:
        recording.labels[name] = labels


def _merge(
    groups: _SamplesByLabels, labels: list[str], message_indexes: np.ndarray, times: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return [messages, labels] for a topic that several nodes share, and which of its cells were reported.

    Each node has its own joints or order. A cell that a message lacks repeats the nearest that was reported.
    """
    table = np.zeros((len(message_indexes), len(labels)))
    reported = np.zeros(table.shape, bool)
    for group_labels, samples in groups.items():
        rows = np.searchsorted(message_indexes, samples.message_indexes)
        columns = [labels.index(label) for label in group_labels]
        cells = np.ix_(rows, columns)
        table[cells] = np.stack(samples.rows)
        reported[cells] = True
    for column, is_reported in zip(table.T, reported.T, strict=True):
        neighbours = timestamps.nearest(times[is_reported], times[~is_reported])
        column[~is_reported] = column[is_reported][neighbours]
    return table, reported
