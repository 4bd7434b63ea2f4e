"""This module reads a run of frames from a source's video file, to decode it or to copy it as it is.

A packet holds one compressed frame. Its timestamp (`pts`) says when the frame is shown, in units of the
stream's time base. A file may store packets in another order than it shows them.
"""

import copy
import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, BinaryIO

import av
import numpy as np

from embodia.datasets import limits
from embodia.datasets.episode import BadEpisode, reading
from embodia.datasets.video import encoding

# FFmpeg would otherwise also open playlists, which name other files and addresses.
_PLAIN_FILES_ONLY = {"format_whitelist": "mov,mp4,matroska,webm,avi,h264", "protocol_whitelist": "none"}
_CONTAINERS_WITHOUT_TIMESTAMPS = ("h264", "avi")
_ASSUMED_FPS = Fraction(30)  # for a stream that gives no rate
_COPIED_CODECS = ("h264", "hevc", "av1")
_COPIED_PIXEL_FORMATS = ("yuv420p", "yuvj420p", "yuv444p")


class Clip:
    """A clip is the footage that a video file shows from `start` up to `end` seconds.

    Making one reads its packets and decodes none, and raises `BadEpisode` if the file is damaged. The clip
    calls `open_file` each time that it reads, and uses `name` in its messages.

    Attributes:
        codec: FFmpeg's name for the codec.
        size: The width and the height, in pixels.
        fps: The average frames per second, or None if the file does not say.
    """

    def __init__(
        self, name: str, open_file: Callable[[], BinaryIO], start: float = -math.inf, end: float = math.inf
    ) -> None:
        self._name = f"the video {name}"
        self._open_file = open_file
        self._start = start
        with reading(self._name), self._demux() as (stream, packets):
            self._read_format(stream)
            stored, shown, self._keyframe_stamps = self._scan(packets, end)
        if not shown and end > 0:
            raise BadEpisode(f"{self._name} is truncated: it holds no frame of this episode. Copy it again.")
        self._stored_stamps = np.array(stored, np.int64)  # of every packet that is read, in the file's order
        self._shown_stamps = np.sort(np.array(shown, np.int64))  # of the clip's own frames

    def _read_format(self, stream: Any) -> None:
        self._time_base = float(stream.time_base)
        context = stream.codec_context
        limits.check_picture(context.width, context.height)
        self.codec = context.codec.canonical_name
        self.size = (context.width, context.height)
        self.fps = float(stream.average_rate) if stream.average_rate else None
        self._has_timestamps = stream.container.format.name not in _CONTAINERS_WITHOUT_TIMESTAMPS
        order_is_known = self._has_timestamps or not context.has_b_frames
        self._format_can_be_copied = (
            self.codec in _COPIED_CODECS and context.pix_fmt in _COPIED_PIXEL_FORMATS and order_is_known
        )

    def _scan(self, packets: Iterator[Any], end: float) -> tuple[list[int], list[int], set[int]]:
        """Return the timestamps of all packets up to `end`, of those in the clip, and of the keyframes."""
        stored = []
        shown = []
        keyframes = set()
        for packet in packets:
            if packet.dts is not None and packet.dts * self._time_base >= end:
                break
            if packet.is_corrupt:
                raise BadEpisode(f"{self._name} is truncated. Copy it again.")
            stored.append(packet.pts)
            if packet.is_keyframe:
                keyframes.add(packet.pts)
            if self._start <= packet.pts * self._time_base < end and not packet.is_discard:
                shown.append(packet.pts)
        return stored, shown, keyframes

    def __len__(self) -> int:
        return len(self._shown_stamps)

    def __iter__(self) -> Iterator[av.VideoFrame]:
        with reading(self._name), self._demux() as (stream, packets):
            stamps_in_order = np.sort(self._stored_stamps)
            wanted = iter(self._shown_stamps.tolist())
            next_wanted = next(wanted, None)
            for number, frame in enumerate(_decode_all(stream.codec_context, packets)):
                stamp = frame.pts if self._has_timestamps else stamps_in_order[number]
                if next_wanted is not None and stamp == next_wanted:
                    yield frame
                    next_wanted = next(wanted, None)
                if next_wanted is None:
                    return
            raise BadEpisode(f"{self._name} has frames that cannot be decoded. Copy it again.")

    @property
    def times(self) -> np.ndarray:
        """The time of each frame, [frames], in seconds since the first."""
        return (self._shown_stamps - self._shown_stamps[:1]) * self._time_base

    @property
    def keyframes(self) -> np.ndarray:
        """The indices of the frames that can be decoded by themselves."""
        return np.flatnonzero(np.isin(self._shown_stamps, list(self._keyframe_stamps)))

    def cut(self, first: int, count: int) -> "Clip":
        """Return the clip of `count` frames from frame `first` on, without reading the file."""
        part = copy.copy(self)
        part._shown_stamps = self._shown_stamps[first : first + count]
        return part

    @property
    def can_be_copied(self) -> bool:
        """Whether the format suits a data set, and the packets need no frame from outside the clip."""
        if not self._format_can_be_copied or not len(self):
            return False
        positions = np.flatnonzero(np.isin(self._stored_stamps, self._shown_stamps))
        if len(positions) != len(self):
            return False
        first_stamp = self._shown_stamps[0]
        is_contiguous = positions[-1] - positions[0] + 1 == len(self)
        starts_with_first_frame = self._stored_stamps[positions[0]] == first_stamp
        return bool(is_contiguous and starts_with_first_frame and first_stamp in self._keyframe_stamps)

    def copy(
        self,
        path: Path,
        fps: float,
        keyframes: Collection[int],
        on_keyframe: Callable[[int, av.VideoFrame], None],
    ) -> dict[str, Any]:
        """Copy the packets to an MP4 file with even times at `fps`, and return LeRobot's description of it.

        Only the frames whose indices are in `keyframes` are decoded, and each is passed to `on_keyframe`.
        """
        packets_before = int(np.argmax(self._stored_stamps == self._shown_stamps[0]))
        own_stamps = self._stored_stamps[packets_before : packets_before + len(self)]
        steps = np.searchsorted(self._shown_stamps, own_stamps)  # the frame that each packet shows
        # Decoding runs this many frames ahead, as no frame may be shown before it is decoded.
        lead = int((np.arange(len(steps)) - steps).max())
        time_base = 1 / encoding.rate(fps)
        with self._demux() as (stream, packets), av.open(str(path), "w", format="mp4") as container:
            target = container.add_stream_from_template(stream, opaque=True)
            target.time_base = time_base
            with reading(self._name):
                for _ in range(packets_before):
                    next(packets)
            for number in range(len(self)):
                step = int(steps[number])
                with reading(self._name):
                    packet = next(packets)
                    if step in keyframes:
                        on_keyframe(step, _decode_alone(stream.codec_context, packet))
                packet.time_base = time_base
                packet.stream = target
                packet.pts = step
                packet.dts = number - lead
                packet.duration = 1
                container.mux(packet)
            info = encoding.describe(self.codec, stream.codec_context, fps)
        return info

    @contextmanager
    def _demux(self) -> Iterator[tuple[Any, Iterator[Any]]]:
        """Open the file, and yield its video stream with the packets from the keyframe before the start."""
        with self._open_file() as file, av.open(file, "r", options=_PLAIN_FILES_ONLY) as container:
            stream: Any = container.streams.video[0]
            stream.codec_context.thread_count = 1  # there is a worker on every core
            if self._start > 0:
                container.seek(int(self._start / stream.time_base), stream=stream)
            yield stream, _packets_with_timestamps(container, stream)


def _packets_with_timestamps(container: Any, stream: Any) -> Iterator[av.Packet]:
    """Yield the packets that hold a frame. If the container has no timestamps, make them by counting."""
    needs_timestamps = container.format.name in _CONTAINERS_WITHOUT_TIMESTAMPS
    fps = stream.average_rate or _ASSUMED_FPS
    frame_duration = max(1, round(1 / (fps * stream.time_base)))
    packets = (packet for packet in container.demux(stream) if packet.size)
    for number, packet in enumerate(packets):
        if needs_timestamps:
            packet.pts = packet.dts = number * frame_duration
        yield packet


def _decode_all(decoder: Any, packets: Iterator[av.Packet]) -> Iterator[av.VideoFrame]:
    for packet in packets:
        yield from decoder.decode(packet)
    yield from decoder.decode(None)  # the frames that the decoder still holds


def _decode_alone(decoder: Any, keyframe: av.Packet) -> av.VideoFrame:
    """Decode one keyframe, and leave the decoder ready for another."""
    frames = decoder.decode(keyframe) + decoder.decode(None)
    decoder.flush_buffers()
    return frames[0]
