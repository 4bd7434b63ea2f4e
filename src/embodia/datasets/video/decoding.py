"""Reads a run of frames from a video."""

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

_spare: deque[np.ndarray] = deque()


def room_for(frames: int, height: int, width: int) -> np.ndarray:
    """An array to decode into. Its memory is used again, as new pages cost a third as much as decoding."""
    size = math.prod(shape := (frames, height, width, 3))
    try:
        memory = _spare.pop()
    except IndexError:
        memory = np.empty(0, np.uint8)
    if len(memory) < size:
        memory = np.empty(size, np.uint8)
    lent = np.frombuffer(memory.data, np.uint8, size)  # every view of it keeps it alive
    weakref.finalize(lent, _spare.append, memory)
    return lent.reshape(shape)


def decode(path: Path, start: float, fps: float, out: np.ndarray) -> None:
    """Fills `out`, [frames, height, width, 3], with the RGB frames from `start` seconds on."""
    filled, slack = 0, 0.5 / fps
    reformatter = VideoReformatter()  # a frame would otherwise set up a colour conversion of its own
    try:
        with open_seekable(path) as file, av.open(file, "r", "mp4", _NO_PROBING) as container:
            stream = container.streams.video[0]
            stream.thread_count = 1  # the loader's threads each decode a video
            for frame in _frames_from(container, stream, start + slack):
                wanted = start + filled / fps
                if frame.time < wanted - slack:
                    continue
                if frame.time > wanted + slack or (frame.height, frame.width) != out.shape[1:3]:
                    break
                out[filled] = reformatter.reformat(frame, format="rgb24").to_ndarray()
                filled += 1
                if filled == len(out):
                    return
    except (av.FFmpegError, IndexError, FileNotFoundError) as error:
        raise InputError(f"{path} cannot be decoded ({error}). Ingest or copy the data set again.") from error
    raise InputError(
        f"{path} has no {out.shape[2]}x{out.shape[1]} frame at {start + filled / fps:.3f} s, where the data "
        "set's metadata puts one. Ingest or copy the data set again."
    )


def _frames_from(container: Any, stream: Any, time: float) -> Iterator[av.VideoFrame]:
    """From a keyframe at or before `time`. Where frames are stored out of order, a seek may land after it."""
    back = 0.0
    while True:
        container.seek(int(max(time - back, 0) / stream.time_base), stream=stream)
        frames = container.decode(stream)
        if (first := next(frames, None)) is None or first.time <= time or back >= time:
            return chain([first], frames) if first else iter(())
        back = 2 * back + 0.5
