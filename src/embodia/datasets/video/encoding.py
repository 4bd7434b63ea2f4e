"""This module encodes pictures as H.264 video.

The colours are BT.601, which LeRobot's decoder assumes, and are tagged so, as players would otherwise guess.
"""

from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.frame import PictureType
from av.video.reformatter import ColorRange

from embodia.datasets import colours
from embodia.datasets.card import Encoding
from embodia.datasets.episode import Picture

_DEFAULT_ENCODING = Encoding()
_BT709 = 1  # the tag of the primaries and the transfer curve that an ordinary screen has


def rate(fps: float) -> Fraction:
    """Return a frame rate as the fraction that a video file stores."""
    return Fraction(fps).limit_denominator(10_000)


def encode(
    path: Path, pictures: Iterable[Picture], fps: float, encoding: Encoding = _DEFAULT_ENCODING
) -> dict[str, Any]:
    """Write pictures of one size to an MP4 file, and return LeRobot's description of it."""
    options = {
        "crf": str(encoding.crf),
        "preset": encoding.preset,
        "g": str(encoding.keyframe_every),
        "bf": "0",  # no B-frames, so frames are stored in the order in which they are shown
        # Without this, the bytes vary from node to node, and with AVX-512 from run to run.
        "x264-params": "cpu-independent=1",
    }
    time_base = 1 / rate(fps)
    with av.open(str(path), "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=rate(fps), options=options)
        stream.thread_count = 1  # there is a worker on every core
        for number, picture in enumerate(pictures):
            frame = _as_frame(picture)
            if number == 0:
                _set_size_and_colours(stream.codec_context, frame)
            frame.pts = number
            frame.time_base = time_base
            frame.pict_type = PictureType.NONE  # or decoded frames would bring their keyframes along
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        info = describe("h264", stream.codec_context, fps)
    return info


def describe(codec: str, context: Any, fps: float) -> dict[str, Any]:
    """Describe a video as LeRobot's metadata does, given its PyAV codec context."""
    return {
        "video.height": context.height,
        "video.width": context.width,
        "video.channels": 3,
        "video.codec": codec,
        "video.pix_fmt": context.pix_fmt,
        "video.fps": fps,
        "has_audio": False,
        "is_depth_map": False,
    }


def _has_even_size(frame: av.VideoFrame) -> bool:
    """Tell whether a frame can be stored as 4:2:0, which halves the colours' width and height."""
    return frame.width % 2 == 0 and frame.height % 2 == 0


def _as_frame(picture: Picture) -> av.VideoFrame:
    """Return a frame for the encoder: a decoded one as it is, if its format suits, and otherwise RGB."""
    if not isinstance(picture, np.ndarray):
        is_plain = colours.is_plain(picture)
        if is_plain and picture.format.name in ("yuv420p", "yuvj420p") and _has_even_size(picture):
            return picture
        picture = colours.to_rgb(picture, exact=not is_plain)
    return av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(picture, np.uint8), "rgb24")


def _set_size_and_colours(encoder: Any, first: av.VideoFrame) -> None:
    encoder.width = first.width
    encoder.height = first.height
    if first.format.is_rgb:
        encoder.pix_fmt = "yuv420p" if _has_even_size(first) else "yuv444p"
    else:
        encoder.pix_fmt = first.format.name
    encoder.color_range = ColorRange.JPEG if colours.has_full_range_format(first) else ColorRange.MPEG
    encoder.colorspace = colours.BT601
    encoder.color_primaries = _BT709
    encoder.color_trc = _BT709
