"""ROS 2 bags in MCAP or SQLite, read without ROS. One bag is one episode."""

import io
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import yaml
import zstandard
from rosbags import rosbag2
from rosbags.serde import SerdeError

from embodia.datasets import limits
from embodia.datasets.episode import BadEpisode
from embodia.datasets.pictures import Stills
from embodia.datasets.readers import Entry, Reader, ros_messages, ros_types
from embodia.datasets.recording import Recording
from embodia.platform.storage import Source
from embodia.platform.storage.source import beside

_SUFFIXES = (".mcap", ".db3", ".mcap.zstd", ".db3.zstd")
_MCAP_MAGIC = b"\x89MCAP0\r\n"  # at both ends of a file
_METADATA = "metadata.yaml"
_LOGS = ("rcl_interfaces/", "rosbag2_interfaces/")  # counted, and not read
_SAME_CLOCK = 0.5e9  # ns by which two topics' delays may differ

# A stream's rows and the numbers of their messages, for each set of column names that it came with.
Rows = dict[tuple[str, ...], tuple[list[np.ndarray], list[int]]]


class Ros2Reader(Reader):
    @staticmethod
    def recognises(source: Source) -> bool:
        names = source.ending(*_SUFFIXES)
        if not names or not names[0].endswith(".mcap") or source.called(_METADATA):
            return bool(names)
        for name in names:
            with source.open(name, read_ahead=False) as file:
                start = file.read(25)
            if len(start) == 25 and start.startswith(_MCAP_MAGIC):
                return start[17:] == b"\x04\x00\x00\x00ros2"  # the profile, with which the header starts
        return False

    def episodes(self) -> Iterator[Entry]:
        bags = defaultdict(list)
        described = set(self.source.called(_METADATA))
        for name in self.source.ending(*_SUFFIXES):
            # An interrupted recording has no metadata, but its pieces are still named after their folder.
            folder = self.source.locate(name).split("/")[-2]
            piece = re.fullmatch(rf"{re.escape(folder)}_\d+\..*", PurePosixPath(name).name)
            bags[beside(name, _METADATA) if piece or beside(name, _METADATA) in described else name].append(
                name
            )
        team = ros_types.team_files(self.source)
        for bag, files in bags.items():
            yield Entry((bag, *files, *team) if bag in described else (*files, *team))

    @contextmanager
    def open(self, entry: Entry) -> Iterator[Recording]:
        files, about = [name for name in entry.files if name.lower().endswith(_SUFFIXES)], {}
        team = ros_types.team_definitions(self.source, [n for n in entry.files if n.endswith(".msg")])
        if entry.file.endswith(_METADATA) and (metadata := yaml.safe_load(self.source.read(entry.file))):
            about = metadata["rosbag2_bagfile_information"]
            listed = [beside(entry.file, PurePosixPath(path).name) for path in about["relative_file_paths"]]
            if missing := [name for name in listed if name not in files]:
                raise BadEpisode(f"it lists the file {missing[0]}, which is missing.")
            files = listed
        with ExitStack() as stack:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="embodia-")))
            # File by file: given a folder, rosbags skips topics whose QoS text differs from the metadata's.
            paths = [self._fetch(name, scratch / str(number)) for number, name in enumerate(files)]
            pieces = [stack.enter_context(rosbag2.Reader(path)) for path in paths]
            bag = _Bag(pieces, team, str(about.get("compression_mode", "")).lower() == "message")
            recording = _read(bag)
            for topic in about.get("topics_with_message_count", []):
                recording.messages.setdefault(topic["topic_metadata"]["name"], 0)
            if (found := sum(recording.messages.values())) < about.get("message_count", 0):
                raise BadEpisode(f"it is truncated: it holds {found} of {about['message_count']} messages.")
            yield recording

    def _fetch(self, name: str, stem: Path) -> Path:
        """Under a plain name, as SQLite reads signs such as ? and # in a path."""
        path = stem.with_suffix(PurePosixPath(name.removesuffix(".zstd")).suffix.lower())
        if name.endswith(".zstd"):
            with self.source.open(name) as packed, path.open("wb") as plain:
                shutil.copyfileobj(zstandard.ZstdDecompressor().stream_reader(packed), plain)
        else:
            self.source.fetch(name, path)
        if path.suffix == ".mcap" and not _ends_well(path):
            raise BadEpisode(
                f"{PurePosixPath(name).name} is truncated. Copy it again; or if the recorder was cut off, "
                "`mcap recover` saves what it holds."
            )
        return path


def _ends_well(mcap: Path) -> bool:
    with mcap.open("rb") as file:
        file.seek(max(file.seek(0, io.SEEK_END) - len(_MCAP_MAGIC), 1))
        return file.read() == _MCAP_MAGIC


class _Bag:
    def __init__(self, pieces: list[rosbag2.Reader], team: ros_types.Definitions, packed: bool) -> None:
        self._pieces, self._team, self._packed = pieces, team, packed

    def messages(self, topic: str | None = None) -> Iterator[tuple[Any, int, Any]]:
        """Each connection, time of arrival and message. The message is None where its type is not read."""
        for piece in self._pieces:
            connections = [c for c in piece.connections if topic in (None, c.topic)]
            wanted = [c for c in connections if not c.msgtype.startswith(_LOGS)]
            decoders = {c.id: ros_types.decoder(c, self._team) for c in wanted}
            for connection, time, data in piece.messages(connections) if connections else ():
                if (decode := decoders.get(connection.id)) is None:
                    yield connection, time, None
                    continue
                if self._packed:
                    data = zstandard.decompress(data, limits.LARGEST_RECORD)
                try:
                    message = decode(data)
                except SerdeError:  # an old bag's type may differ from today's of that name
                    message = None
                yield connection, time, message

    def pictures(self, topic: str) -> Iterator[np.ndarray | bytes]:
        return (ros_messages.picture(message) for _, _, message in self.messages(topic))


def _read(bag: _Bag) -> Recording:
    """Everything but the pictures' pixels, which are read in a pass of their own."""
    recording = Recording()
    stamps: dict[str, list[tuple[int, int]]] = defaultdict(list)  # of arrival, and the header's
    streams: dict[tuple[str, str], Rows] = defaultdict(dict)
    cameras = set()
    for connection, time, message in bag.messages():
        topic = connection.topic
        recording.messages[topic] = recording.messages.get(topic, 0) + 1
        limits.check_length(recording.messages[topic], limits.MOST_SAMPLES)
        if message is None:
            if not connection.msgtype.startswith(_LOGS):
                recording.unusable[topic] = (
                    f"its type is not defined, or does not fit; put {connection.msgtype}.msg, and the "
                    "files of the types within it, in the source's folder"
                )
            continue
        stamps[topic].append((time, ros_messages.header_time(message)))
        if connection.msgtype in ros_messages.IMAGE_TYPES:
            cameras.add(topic)
            if reason := ros_messages.why_no_picture(message):
                recording.unusable[topic] = reason
            continue
        for name, value, labels in ros_messages.fields(message, topic):
            if isinstance(value, str):
                recording.texts[name] = recording.texts.get(name) or value
            elif recording.admits(name, len(value)):
                rows, numbers = streams[topic, name].setdefault(labels, ([], []))
                rows.append(value.copy())  # or it would keep its whole message alive
                numbers.append(len(stamps[topic]) - 1)

    times = _one_clock({topic: np.array(pairs, np.int64) for topic, pairs in stamps.items()})
    for topic in sorted(cameras - recording.unusable.keys()):
        recording.pictures[topic] = Stills(len(times[topic]), partial(bag.pictures, topic))
        recording.times[topic] = times[topic]
    for (topic, name), groups in sorted(streams.items()):
        if topic not in recording.unusable:
            _add_stream(recording, name, groups, times[topic])
    return recording


def _one_clock(stamps: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Seconds by the headers' clock, which may be a simulator's. Other topics' arrivals are put on it."""
    running = {t: pairs for t, pairs in stamps.items() if pairs[:, 1].all() and np.ptp(pairs[:, 1]) > 0}
    delays = {topic: np.median(pairs[:, 0] - pairs[:, 1]) for topic, pairs in running.items()}
    times = {topic: pairs[:, 0] for topic, pairs in stamps.items()}
    if running:
        usual = delays[max(running, key=lambda topic: len(running[topic]))]
        agreeing = [topic for topic in running if abs(delays[topic] - usual) < _SAME_CLOCK]
        quickest = running[min(agreeing, key=delays.__getitem__)]
        arrivals, delay = quickest[:, 0], quickest[:, 0] - quickest[:, 1]
        for topic, arrived in times.items():
            latest = np.maximum(np.searchsorted(arrivals, arrived, side="right") - 1, 0)
            times[topic] = stamps[topic][:, 1] if topic in agreeing else arrived - delay[latest]
    start = min((stamp.min() for stamp in times.values()), default=0)
    return {topic: (stamp - start) / 1e9 for topic, stamp in times.items()}


def _add_stream(recording: Recording, name: str, groups: Rows, times: np.ndarray) -> None:
    if any(len({len(row) for row in rows}) > 1 for rows, _ in groups.values()) or (
        () in groups and len(groups) > 1
    ):
        recording.unusable[name] = "its messages differ in length"
        return
    numbers = np.sort(np.concatenate([numbers for _, numbers in groups.values()]))
    recording.times[name] = times[numbers]
    if labels := list(dict.fromkeys(label for labels in groups for label in labels)):
        recording.labels[name] = labels
    if len(groups) == 1:
        recording.numbers[name] = np.stack(next(iter(groups.values()))[0])
        return
    # Several nodes share the topic, each with its own joints or its own order.
    table = np.zeros((len(numbers), len(labels)))
    known = np.zeros(table.shape, bool)
    for names, (rows, own) in groups.items():
        cells = np.ix_(np.searchsorted(numbers, own), [labels.index(label) for label in names])
        table[cells], known[cells] = np.stack(rows), True
    for column, given in zip(table.T, known.T, strict=True):
        stamps, first = np.unique(times[numbers][given], return_index=True)
        column[~given] = np.interp(times[numbers][~given], stamps, column[given][first])
    recording.numbers[name] = table
