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

from embodia.datasets import colours, limits
from embodia.datasets.episode import BadEpisode, Picture, reading
from embodia.datasets.video import encoding
from embodia.datasets.video.display import HEADER_ONLY, SIZE_LIMIT, Display

# FFmpeg would otherwise also open playlists, which name other files and addresses.
_PLAIN_FILES_ONLY = {"format_whitelist": "mov,mp4,matroska,webm,avi,h264,hevc", "protocol_whitelist": "none"}
_CONTAINERS_WITHOUT_TIMESTAMPS = ("h264", "hevc", "avi")
_ASSUMED_FPS = Fraction(30)  # for a stream that gives no rate
_COPIED_CODECS = ("h264", "hevc", "av1")
_COPIED_PIXEL_FORMATS = ("yuv420p", "yuvj420p", "yuv444p")
_DEPTH_PIXEL_FORMATS = ("gray12", "gray14", "gray16", "grayf32")  # each without its byte order


class Clip:
    """A clip is the footage that a video file shows from `start` up to `end` seconds.

    Iterating it yields the pictures that a player shows. Making one reads its packets and decodes two
    keyframes, and raises `BadEpisode` if the file is damaged. The clip calls `open_file` each time that it
    reads, and uses `name` in its messages.

    Attributes:
        codec: FFmpeg's name for the codec.
        size: The width and the height as shown, in pixels.
        stored_size: The width and the height before the video is turned, and its pixels are made square.
        is_plain: Whether a decoder that ignores the video's tags, as LeRobot's does, reads it right.
        fps: The average frames per second, or None if the file does not say.
    """

    def __init__(
        self, name: str, open_file: Callable[[], BinaryIO], start: float = -math.inf, end: float = math.inf
    ) -> None:
        self._name = f"the video {name}"
        self._open_file = open_file
        self._start = start
        # FFmpeg forgets an absurd size once it tries to decode, so the header is checked first.
        with reading(self._name), self._demux(HEADER_ONLY) as (stream, _):
            limits.check_picture(stream.width, stream.height)
        with reading(self._name), self._demux() as (stream, packets):
            self._read_format(stream)
            stored, shown, self._keyframe_stamps, outer_keyframes = self._scan(packets, end)
            if shown and end > 0:
                self._read_display(stream, outer_keyframes)
        if not shown and end > 0:
            raise BadEpisode(f"{self._name} is truncated: it holds no frame of this episode. Copy it again.")
        self._stored_stamps = np.array(stored, np.int64)  # of every packet that is read, in the file's order
        self._shown_stamps = np.sort(np.array(shown, np.int64))  # of the clip's own frames

    def _read_format(self, stream: Any) -> None:
        self._time_base = float(stream.time_base)
        context = stream.codec_context
        limits.check_picture(context.width, context.height)
        self.codec = context.codec.canonical_name
        self.stored_size = (context.width, context.height)
        self.size = self.stored_size
        self.is_plain = True
        self.fps = float(stream.average_rate) if stream.average_rate else None
        self._has_timestamps = stream.container.format.name not in _CONTAINERS_WITHOUT_TIMESTAMPS
        order_is_known = self._has_timestamps or not context.has_b_frames
        self._format_can_be_copied = (
            self.codec in _COPIED_CODECS and context.pix_fmt in _COPIED_PIXEL_FORMATS and order_is_known
        )

    def _read_display(self, stream: Any, keyframes: list[av.Packet]) -> None:
        """Learn from its first and last keyframe how the clip is shown."""
        decoder = stream.codec_context
        if (decoder.pix_fmt or "").startswith(_DEPTH_PIXEL_FORMATS):
            raise BadEpisode(f"{self._name} holds depth ({decoder.pix_fmt}), not colour.")
        frames = (frame for keyframe in keyframes for frame in _decode_alone(decoder, keyframe))
        for number, frame in enumerate(frames):
            if number == 0:
                self.size = Display.of(frame, decoder, stream.sample_aspect_ratio).size
            self.is_plain &= self._is_plain_frame(frame, stream)

    def _is_plain_frame(self, frame: av.VideoFrame, stream: Any) -> bool:
        display = Display.of(frame, stream.codec_context, stream.sample_aspect_ratio)
        return colours.is_plain(frame) and not display.changes_frames and display.size == self.stored_size

    def _scan(
        self, packets: Iterator[Any], end: float
    ) -> tuple[list[int], list[int], set[int], list[av.Packet]]:
        """Return the timestamps of all packets up to `end`, of those in the clip, and of the keyframes.

        Also return the clip's first and last keyframe, or the one before it if it has none.
        """
        outer_keyframes: list[Any] = []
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
                first_is_inside = outer_keyframes and outer_keyframes[0].pts * self._time_base >= self._start
                if packet.pts * self._time_base < end:
                    outer_keyframes = [outer_keyframes[0], packet] if first_is_inside else [packet]
            if self._start <= packet.pts * self._time_base < end and not packet.is_discard:
                shown.append(packet.pts)
        return stored, shown, keyframes, outer_keyframes

    def __len__(self) -> int:
        return len(self._shown_stamps)

    def __iter__(self) -> Iterator[Picture]:
        with reading(self._name), self._demux() as (stream, packets):
            stamps_in_order = np.sort(self._stored_stamps)
            wanted = iter(self._shown_stamps.tolist())
            next_wanted = next(wanted, None)
            display = None
            for number, frame in enumerate(_decode_all(stream.codec_context, packets)):
                stamp = frame.pts if self._has_timestamps else stamps_in_order[number]
                if next_wanted is not None and stamp == next_wanted:
                    display = display or Display.of(frame, stream.codec_context, stream.sample_aspect_ratio)
                    yield display.picture(frame)
                    next_wanted = next(wanted, None)
                if next_wanted is None:
                    return
            raise BadEpisode(f"{self._name} has frames that cannot be decoded. Copy it again.")

    @property
    def times(self) -> np.ndarray:
        """The time of each frame, [frames], in seconds since the first."""
        return (self._shown_stamps - self._shown_stamps[:1]) * self._time_base

    @property
    def first_time(self) -> float:
        """The second of the file at which the first frame is shown."""
        return float(self._shown_stamps[0] * self._time_base)

    @property
    def keyframes(self) -> np.ndarray:
        """The indices of the frames that can be decoded by themselves."""
        return np.flatnonzero(np.isin(self._shown_stamps, list(self._keyframe_stamps)))

    def cut(self, first: int, count: int) -> "Clip":
        """Return the clip of `count` frames from frame `first` on, without reading the file."""
        return self.only(np.arange(first, first + count))

    def only(self, indices: np.ndarray) -> "Clip":
        """Return the clip of the frames at these ascending indices, as far as it has them."""
        part = copy.copy(self)
        part._shown_stamps = self._shown_stamps[indices[indices < len(self)]]
        return part

    @property
    def can_be_copied(self) -> bool:
        """Whether the format suits a data set, and the packets need no frame from outside the clip."""
        if not self._format_can_be_copied or not self.is_plain or not len(self):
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
                        on_keyframe(step, self._decode_copied(packet, stream))
                packet.time_base = time_base
                packet.stream = target
                packet.pts = step
                packet.dts = number - lead
                packet.duration = 1
                container.mux(packet)
            info = encoding.describe(self.codec, stream.codec_context, fps)
        return info

    def _decode_copied(self, keyframe: av.Packet, stream: Any) -> av.VideoFrame:
        """Decode a keyframe that is being copied, and refuse it if it is unlike the first and the last."""
        frame = _decode_alone(stream.codec_context, keyframe)[0]
        if not self._is_plain_frame(frame, stream):
            raise BadEpisode(f"{self._name} changes its size or its colours, and back. Encode it again.")
        return frame

    @contextmanager
    def _demux(self, options: dict[str, str] = SIZE_LIMIT) -> Iterator[tuple[Any, Iterator[Any]]]:
        """Open the file, and yield its video stream with the packets from the keyframe before the start."""
        with self._open_file() as file, av.open(file, "r", options=_PLAIN_FILES_ONLY | options) as container:
            stream: Any = container.streams.video[0]
            stream.codec_context.options = dict(SIZE_LIMIT)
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
            # An AVI file counts the frames that its recorder dropped, and so knows when each is due.
            packet.pts = packet.dts = (
                packet.dts if container.format.name == "avi" else number * frame_duration
            )
        yield packet


def _decode_all(decoder: Any, packets: Iterator[av.Packet]) -> Iterator[av.VideoFrame]:
    for packet in packets:
        yield from decoder.decode(packet)
    yield from decoder.decode(None)  # the frames that the decoder still holds


def _decode_alone(decoder: Any, keyframe: av.Packet) -> list[av.VideoFrame]:
    """Decode one keyframe, if it gives a frame by itself, and leave the decoder ready for another."""
    frames = decoder.decode(keyframe) + decoder.decode(None)
    decoder.flush_buffers()
    return frames
