"""This module decodes runs of frames from a data set's videos, which is most of the loader's work."""

import math
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from PIL import Image, ImageOps

from embodia.datasets import limits
from embodia.datasets.episode import BadEpisode
from embodia.datasets.video.display import HEADER_ONLY, SIZE_LIMIT, Display
from embodia.errors import InputError, StandIn
from embodia.platform.storage.blocks import open_seekable

# Caches of pictures and of latents are named by this. Raise it whenever `decode` changes its pictures.
REVISION = 2

_FIX = "Repeat the `embodia ingest` that made the data set, which mends it, or copy it again."
_SEEK_BACK_SECONDS = 0.5  # the first step back, after a seek has landed too late

_spare_buffers: deque[np.ndarray] = deque()


class DamagedVideo(InputError):
    """A video of a data set cannot be decoded or shown, or lacks a frame that the metadata promises."""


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


def shown_size(path: Path, declared: tuple[int, int]) -> tuple[int, int]:
    """Return the height and the width at which a video is shown, given those that its data set declares.

    The two differ if the video is turned or stretched, or `ingest` has since replaced it by an upright one.
    """
    with _refusing(path):
        limits.check_picture(declared[1], declared[0])
    # Damage is reported by `decode`, and only if training comes to it.
    with suppress(DamagedVideo), _open(path) as (container, stream):
        for frame in container.decode(stream):
            width, height = Display.of(frame, stream.codec_context, stream.sample_aspect_ratio).size
            is_declared = (frame.height, frame.width) in (declared, declared[::-1])
            return (height, width) if is_declared else declared
    return declared


def decode(path: Path, start: float, fps: float, out: np.ndarray) -> None:
    """Fill `out`, uint8 [frames, height, width, 3], with what an MP4 file shows from `start` seconds on."""
    filled = 0
    half_frame = 0.5 / fps
    size = (out.shape[2], out.shape[1])
    reformatter = VideoReformatter()  # each frame would otherwise set up a colour conversion of its own
    display = None
    with _open(path) as (container, stream):
        stored_size = (stream.width, stream.height)
        for frame in _frames_from(container, stream, start + half_frame):
            wanted_time = start + filled / fps
            if frame.time < wanted_time - half_frame:
                continue
            display = display or Display.of(frame, stream.codec_context, stream.sample_aspect_ratio)
            # The size is that of the camera's first video, which may be turned otherwise than this one.
            has_size = size in (display.size, stored_size, stored_size[::-1])
            if frame.time > wanted_time + half_frame or not has_size:
                break
            out[filled] = _letterboxed(display.rgb(frame, reformatter, exact=False), size)
            filled += 1
            if filled == len(out):
                return
    raise DamagedVideo(
        f"{path} has no {out.shape[2]}x{out.shape[1]} frame at {start + filled / fps:.3f} s, where the data "
        f"set's metadata puts one. {_FIX}"
    )


@contextmanager
def _open(path: Path) -> Iterator[tuple[Any, Any]]:
    """Yield an MP4 file's container and video stream, and turn a failure to decode into `DamagedVideo`."""
    try:
        with (
            _refusing(path),
            open_seekable(path) as file,
            av.open(file, "r", "mp4", HEADER_ONLY) as container,  # its index says all that is needed
        ):
            stream = container.streams.video[0]
            limits.check_picture(stream.width, stream.height)
            stream.codec_context.options = dict(SIZE_LIMIT)
            stream.thread_count = 1  # the loader's threads each decode a video
            yield container, stream
    except (av.FFmpegError, IndexError, FileNotFoundError) as error:
        raise DamagedVideo(f"{path} cannot be decoded ({error}). {_FIX}") from error
    except StandIn as error:
        raise DamagedVideo(str(error)) from error


@contextmanager
def _refusing(path: Path) -> Iterator[None]:
    """Turn a `BadEpisode` in the block into a `DamagedVideo`, as training cannot set an episode aside."""
    try:
        yield
    except BadEpisode as error:
        raise DamagedVideo(f"{path} cannot be used: {error}") from error


def _letterboxed(picture: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Fit a picture into a width and a height as a player does, with black bars if their shapes differ."""
    if (picture.shape[1], picture.shape[0]) == size:
        return picture
    return np.asarray(ImageOps.pad(Image.fromarray(picture), size))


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
