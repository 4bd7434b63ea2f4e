"""This module turns a decoded frame into RGB by the colour matrix and the range that its tags name.

PyAV before version 17 ignores both tags unless it is told them, and LeRobot does not tell it. Tags are
numbered as in ITU-T H.273.
"""

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, Interpolation, VideoReformatter

from embodia.datasets.episode import BadEpisode

BT601 = 6

# These are BT.709, FCC, SMPTE 240M, and BT.2020 in both its forms. FFmpeg takes an untagged frame as BT.601.
_OTHER_MATRICES = (1, 4, 7, 9, 10)
_UNREAD_MATRICES = {8: "YCgCo", 11: "YDzDx", 14: "ICtCp", 15: "IPT-C2"}
# FFmpeg's usual conversion is about two levels too dark, which would add up in a video that is encoded again.
_FULL_CHROMA = 0x2000  # SWS_FULL_CHR_H_INT
_ACCURATE_ROUNDING = 0x40000  # SWS_ACCURATE_RND
_EXACT = Interpolation.BILINEAR | _FULL_CHROMA | _ACCURATE_ROUNDING


def is_plain(frame: av.VideoFrame) -> bool:
    """Tell whether a decoder that ignores a frame's matrix and range gets its colours right."""
    if frame.format.is_rgb:
        return True
    if frame.colorspace in _OTHER_MATRICES or frame.colorspace in _UNREAD_MATRICES:
        return False
    return frame.color_range != ColorRange.JPEG or has_full_range_format(frame)


def has_full_range_format(frame: av.VideoFrame) -> bool:
    """Tell whether a frame's pixel format itself says that its levels run from 0 to 255."""
    return frame.format.name.startswith(("yuvj", "gray"))


def to_rgb(frame: av.VideoFrame, reformatter: VideoReformatter | None = None, *, exact: bool) -> np.ndarray:
    """Return a frame as RGB uint8 [height, width, 3]. An `exact` conversion takes several times as long.

    The frames of one video may share a `reformatter`, so that the conversion is set up only once.
    """
    reformatter = reformatter or VideoReformatter()
    interpolation = _EXACT if exact else Interpolation.BILINEAR
    if is_plain(frame):
        return reformatter.reformat(frame, format="rgb24", interpolation=interpolation).to_ndarray()
    if frame.colorspace in _UNREAD_MATRICES:
        matrix = _UNREAD_MATRICES[frame.colorspace]
        raise BadEpisode(f"a video's colours are {matrix}, which cannot be read. Export it as BT.709.")
    converted = reformatter.reformat(
        frame,
        format="rgb24",
        interpolation=interpolation,
        src_colorspace=frame.colorspace if frame.colorspace in _OTHER_MATRICES else BT601,
        dst_colorspace=Colorspace.DEFAULT,  # PyAV applies the source's only if the two differ
        src_color_range=ColorRange.JPEG if has_full_range_format(frame) else frame.color_range,
    )
    return converted.to_ndarray()
