"""A run of frames in a video file, which is decoded or else copied as it is."""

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

# FFmpeg also opens playlists, which name other files and addresses.
_CONTAINERS = {"format_whitelist": "mov,mp4,matroska,webm,avi,h264", "protocol_whitelist": "none"}
_COPIED_CODECS = ("h264", "hevc", "av1")
_COPIED_PIXELS = ("yuv420p", "yuvj420p", "yuv444p")


class Clip:
    """The frames shown from `start` up to `end` seconds. Making one reads their packets and decodes none."""

    def __init__(
        self, name: str, open_file: Callable[[], BinaryIO], start: float = -math.inf, end: float = math.inf
    ) -> None:
        self._name, self._open_file, self._start = f"the video {name}", open_file, start
        stamps, self._keyframes = [], set()
        with reading(self._name), self._demux() as (stream, packets):
            self._tick, context = float(stream.time_base), stream.codec_context
            limits.check_picture(context.width, context.height)
            self.codec, self.size = context.codec.canonical_name, (context.width, context.height)
            self.fps = float(stream.average_rate) if stream.average_rate else None
            self._fits = self.codec in _COPIED_CODECS and context.pix_fmt in _COPIED_PIXELS
            self._stamped = stream.container.format.name not in ("h264", "avi")
            self._fits &= self._stamped or not context.has_b_frames  # or else their order is unknown
            shown = []
            for packet in packets:
                if packet.dts is not None and packet.dts * self._tick >= end:
                    break
                if packet.is_corrupt:
                    raise BadEpisode(f"{self._name} is truncated. Copy it again.")
                stamps.append(packet.pts)
                if packet.is_keyframe:
                    self._keyframes.add(packet.pts)
                if start <= packet.pts * self._tick < end and not packet.is_discard:
                    shown.append(packet.pts)
        if not shown and end > 0:
            raise BadEpisode(f"{self._name} is truncated: it holds no frame of this episode. Copy it again.")
        self._stored = np.array(stamps, np.int64)  # in the order of the file, where frames may run ahead
        self._shown = np.sort(np.array(shown, np.int64))

    def __len__(self) -> int:
        return len(self._shown)

    def __iter__(self) -> Iterator[av.VideoFrame]:
        with reading(self._name), self._demux() as (stream, packets):
            frames = (
                frame for packet in _then_flush(packets) for frame in stream.codec_context.decode(packet)
            )
            stamps = np.sort(self._stored)
            wanted = iter(self._shown.tolist())
            next_wanted = next(wanted, None)
            for number, frame in enumerate(frames):
                stamp = frame.pts if self._stamped else stamps[number]
                if next_wanted is not None and stamp == next_wanted:
                    yield frame
                    next_wanted = next(wanted, None)
                if next_wanted is None:
                    return
            raise BadEpisode(f"{self._name} has frames that cannot be decoded. Copy it again.")

    @property
    def times(self) -> np.ndarray:
        """Seconds since the first frame."""
        return (self._shown - self._shown[:1]) * self._tick

    @property
    def keyframes(self) -> np.ndarray:
        return np.flatnonzero(np.isin(self._shown, list(self._keyframes)))

    def cut(self, first: int, count: int) -> "Clip":
        part = copy.copy(self)
        part._shown = self._shown[first : first + count]
        return part

    @property
    def can_be_copied(self) -> bool:
        """Whether its packets start with a keyframe and need no frame from outside the clip."""
        positions = np.flatnonzero(np.isin(self._stored, self._shown))
        return bool(
            self._fits
            and len(positions) == len(self) > 0
            and positions[-1] - positions[0] + 1 == len(self)
            and self._stored[positions[0]] == self._shown[0]
            and self._shown[0] in self._keyframes
        )

    def copy(
        self, path: Path, fps: float, keyframes: Collection[int], see: Callable[[int, av.VideoFrame], None]
    ) -> dict[str, Any]:
        """Writes the packets with even times at `fps`, and decodes only `keyframes`, for `see`."""
        first = int(np.argmax(self._stored == self._shown[0]))
        steps = np.searchsorted(self._shown, self._stored[first : first + len(self)])
        lead = int((np.arange(len(steps)) - steps).max())  # no frame may be shown before it is decoded
        tick = 1 / encoding.rate(fps)
        with self._demux() as (stream, packets), av.open(str(path), "w", format="mp4") as container:
            target = container.add_stream_from_template(stream, opaque=True)
            target.time_base = tick
            for number in range(-first, len(self)):
                with reading(self._name):
                    packet = next(packets)
                    if number < 0:
                        continue
                    if (step := int(steps[number])) in keyframes:
                        see(step, _decode_alone(stream.codec_context, packet))
                packet.time_base, packet.stream = tick, target
                packet.pts, packet.dts, packet.duration = step, number - lead, 1
                container.mux(packet)
            info = encoding.describe(self.codec, stream.codec_context, fps)
        return info

    @contextmanager
    def _demux(self) -> Iterator[tuple[Any, Iterator[Any]]]:
        with self._open_file() as file, av.open(file, "r", options=_CONTAINERS) as container:
            stream: Any = container.streams.video[0]
            stream.codec_context.thread_count = 1  # there is a worker on every core
            if self._start > 0:
                container.seek(int(self._start / stream.time_base), stream=stream)
            yield stream, _stamped(container, stream)


def _stamped(container: Any, stream: Any) -> Iterator[av.Packet]:
    """The packets that hold a frame. Where the container has no times for showing them, they are counted."""
    counted = container.format.name in ("h264", "avi")
    step = max(1, round(1 / ((stream.average_rate or Fraction(30)) * stream.time_base)))
    for number, packet in enumerate(packet for packet in container.demux(stream) if packet.size):
        if counted:
            packet.pts = packet.dts = number * step
        yield packet


def _then_flush(packets: Iterator[av.Packet]) -> Iterator[av.Packet | None]:
    yield from packets
    yield None


def _decode_alone(decoder: Any, keyframe: av.Packet) -> av.VideoFrame:
    frames = decoder.decode(keyframe) + decoder.decode(None)
    decoder.flush_buffers()
    return frames[0]
