"""This module decodes runs of frames from a data set's videos, which is most of the loader's work."""

import math
import weakref
from collections import deque
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from embodia.errors import InputError
from embodia.platform.storage.blocks import open_seekable

# An MP4 file's index says all that is needed. FFmpeg would decode several frames to be sure.
_NO_PROBING = {"probesize": "32", "skip_frame": "all"}
_SEEK_BACK_SECONDS = 0.5  # the first step back, after a seek has landed too late

_spare_buffers: deque[np.ndarray] = deque()


class DamagedVideo(InputError):
    """A video of a data set cannot be decoded, or lacks a frame that the data set's metadata promises."""


def frame_buffer(frames: int, height: int, width: int) -> np.ndarray:
    """Return an uninitialised uint8 [frames, height, width, 3] to decode into.

    Its memory is used again once no view of it is left, as new pages cost a third as much as decoding.
    """
    shape = (frames, height, width, 3)
    size = math.prod(shape)
    try:
        buffer = _spare_buffers.pop()
    except IndexError:
        buffer = np.empty(0, np.uint8)
    if len(buffer) < size:
        buffer = np.empty(size, np.uint8)
    lent = np.frombuffer(buffer.data, np.uint8, size)  # unlike a slice, this is kept alive by its views
    weakref.finalize(lent, _spare_buffers.append, buffer)
    return lent.reshape(shape)


def decode(path: Path, start: float, fps: float, out: np.ndarray) -> None:
    """Fill `out`, uint8 [frames, height, width, 3], with an MP4 file's RGB frames from `start` seconds on."""
    filled = 0
    half_frame = 0.5 / fps
    reformatter = VideoReformatter()  # each frame would otherwise set up a colour conversion of its own
    try:
        with open_seekable(path) as file, av.open(file, "r", "mp4", _NO_PROBING) as container:
            stream = container.streams.video[0]
            stream.thread_count = 1  # the loader's threads each decode a video
            for frame in _frames_from(container, stream, start + half_frame):
                wanted_time = start + filled / fps
                if frame.time < wanted_time - half_frame:
                    continue
                if frame.time > wanted_time + half_frame or (frame.height, frame.width) != out.shape[1:3]:
                    break
                out[filled] = reformatter.reformat(frame, format="rgb24").to_ndarray()
                filled += 1
                if filled == len(out):
                    return
    except (av.FFmpegError, IndexError, FileNotFoundError) as error:
        raise DamagedVideo(
            f"{path} cannot be decoded ({error}). Ingest or copy the data set again."
        ) from error
    raise DamagedVideo(
        f"{path} has no {out.shape[2]}x{out.shape[1]} frame at {start + filled / fps:.3f} s, where the data "
        "set's metadata puts one. Ingest or copy the data set again."
    )


def _frames_from(container: Any, stream: Any, time: float) -> Iterator[av.VideoFrame]:
    """Return the frames from a keyframe at or before `time` seconds on.

    Where frames are stored out of order, a seek may land after `time`. It is then tried from further back.
    """
    seconds_back = 0.0
    while True:
        container.seek(int(max(time - seconds_back, 0) / stream.time_base), stream=stream)
        frames = container.decode(stream)
        first = next(frames, None)
        if first is None:
            return iter(())
        if first.time <= time or seconds_back >= time:
            return chain([first], frames)
        seconds_back = 2 * seconds_back + _SEEK_BACK_SECONDS
