"""Encodes pictures as H.264."""

from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.frame import PictureType

from embodia.datasets.card import Encoding
from embodia.datasets.episode import Picture

_DEFAULT = Encoding()


def rate(fps: float) -> Fraction:
    return Fraction(fps).limit_denominator(10_000)


def encode(
    path: Path, pictures: Iterable[Picture], fps: float, encoding: Encoding = _DEFAULT
) -> dict[str, Any]:
    """Writes an MP4 file, and returns its description."""
    options = {
        "crf": str(encoding.crf),
        "preset": encoding.preset,
        "g": str(encoding.keyframe_every),
        "bf": "0",
        # Or the bytes vary from node to node, and with AVX-512 from run to run.
        "x264-params": "cpu-independent=1",
    }
    tick = 1 / rate(fps)
    with av.open(str(path), "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=rate(fps), options=options)
        stream.thread_count = 1  # there is a worker on every core
        for number, picture in enumerate(pictures):
            frame = _frame(picture)
            if number == 0:
                _fit(stream.codec_context, frame)
            frame.pts, frame.time_base = number, tick
            frame.pict_type = PictureType.NONE  # or a decoded frame would bring its keyframes along
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        info = describe("h264", stream.codec_context, fps)
    return info


def describe(codec: str, context: Any, fps: float) -> dict[str, Any]:
    """A video, in the words of LeRobot's metadata."""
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


def _frame(picture: Picture) -> av.VideoFrame:
    if not isinstance(picture, np.ndarray):
        if picture.format.name in ("yuv420p", "yuvj420p") and not (picture.width % 2 or picture.height % 2):
            return picture
        picture = picture.to_ndarray(format="rgb24")
    return av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(picture, np.uint8), "rgb24")


def _fit(encoder: Any, first: av.VideoFrame) -> None:
    encoder.width, encoder.height = first.width, first.height
    if first.format.is_rgb:
        encoder.pix_fmt = "yuv444p" if first.width % 2 or first.height % 2 else "yuv420p"
    else:  # the same numbers must keep meaning the same colours
        encoder.pix_fmt = first.format.name
        encoder.colorspace, encoder.color_range = first.colorspace, first.color_range
