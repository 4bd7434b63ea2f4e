"""Encodes pictures as H.264."""

from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np

# Training reads windows from anywhere, and decodes from the keyframe before each.
_OPTIONS = {"crf": "18", "preset": "veryfast", "g": "8", "bf": "0"}


def encode(path: Path, pictures: Iterable[np.ndarray], fps: float) -> dict[str, Any]:
    """Writes an MP4 file, and returns its description in the words of LeRobot's metadata."""
    with av.open(str(path), "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=Fraction(fps).limit_denominator(1001), options=_OPTIONS)
        stream.thread_count = 1  # there is a worker on every core
        for number, picture in enumerate(pictures):
            if number == 0:
                stream.height, stream.width = picture.shape[:2]
                stream.pix_fmt = "yuv444p" if stream.height % 2 or stream.width % 2 else "yuv420p"
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), "rgb24")))
        container.mux(stream.encode())
        return {
            "video.height": stream.height,
            "video.width": stream.width,
            "video.channels": 3,
            "video.codec": "h264",
            "video.pix_fmt": stream.pix_fmt,
            "video.fps": fps,
            "has_audio": False,
            "is_depth_map": False,
        }
