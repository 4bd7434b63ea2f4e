"""This module shows a video's frames as a player does: upright, with square pixels, and in sRGB."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Self

import av
import numpy as np
from av.sidedata.sidedata import SideDataContainer, Type
from av.video.reformatter import VideoReformatter
from PIL import Image

from embodia.datasets import colours, limits
from embodia.datasets.episode import BadEpisode, Picture
from embodia.datasets.video import tone_mapping

# With this option, FFmpeg refuses a larger picture before it allocates one.
SIZE_LIMIT = {"max_pixels": str(limits.LONGEST_SIDE**2)}
# With these, FFmpeg opens no decoder while it opens a file, and so keeps the size that the header declares.
HEADER_ONLY = {"probesize": "32", "codec_whitelist": "none"}
# Scaling to an even size leaves proportions that are off by less than this fraction.
_PROPORTION_TOLERANCE = 0.02
_ANGLE_TOLERANCE = 1  # degrees


@dataclass(frozen=True)
class Display:
    """A display holds what a video says about showing its frames, besides their own matrix and range."""

    size: tuple[int, int]  # the width and the height as shown
    stretched: bool  # whether the stored pixels are not square
    transposed: bool  # whether rows become columns
    flipped_axes: tuple[int, ...]  # the axes that are reversed after that
    transfer: int  # the transfer curve's tag
    primaries: int  # the primaries' tag

    @classmethod
    def of(cls, frame: av.VideoFrame, decoder: Any, pixel_aspect: Fraction | None = None) -> Self:
        """Read a video's display from one frame, and from the PyAV codec context that has just decoded it.

        `pixel_aspect` is a pixel's width over its height, if the container says. Raises `BadEpisode` if the
        video cannot be shown.
        """
        aspect = pixel_aspect or decoder.sample_aspect_ratio or 1
        stretched = not math.isclose(aspect, 1, rel_tol=_PROPORTION_TOLERANCE)
        width = max(2, round(frame.width * aspect / 2) * 2) if stretched else frame.width
        limits.check_picture(width, frame.height)
        transposed, flipped_axes = _orientation(frame)
        size = (frame.height, width) if transposed else (width, frame.height)
        return cls(size, stretched, transposed, flipped_axes, decoder.color_trc, decoder.color_primaries)

    @property
    def changes_frames(self) -> bool:
        """Whether a frame is shown otherwise than it is stored."""
        is_turned = self.transposed or bool(self.flipped_axes)
        return is_turned or self.stretched or tone_mapping.is_needed(self.transfer, self.primaries)

    def picture(self, frame: av.VideoFrame) -> Picture:
        """Return a frame as it is shown, which is the frame itself if nothing about it changes."""
        if not self.changes_frames and (frame.width, frame.height) == self.size:
            return frame
        return self.rgb(frame, exact=True)

    def rgb(
        self, frame: av.VideoFrame, reformatter: VideoReformatter | None = None, *, exact: bool
    ) -> np.ndarray:
        """Return a frame as it is shown, as RGB uint8 [height, width, 3]. `colours.to_rgb` has the options.

        If the video changes its resolution, frames are scaled to `size`, unless that would distort them.
        """
        maps_tones = tone_mapping.is_needed(self.transfer, self.primaries)  # which magnifies any error
        picture = colours.to_rgb(frame, reformatter, exact=exact or maps_tones)
        if maps_tones:
            picture = tone_mapping.to_srgb(picture, self.transfer, self.primaries)
        if self.transposed:
            picture = picture.swapaxes(0, 1)
        if self.flipped_axes:
            picture = np.flip(picture, self.flipped_axes)
        height, width, _ = picture.shape
        if (width, height) != self.size and (self.stretched or self._has_proportions(width, height)):
            picture = np.asarray(Image.fromarray(picture).resize(self.size, Image.Resampling.BICUBIC))
        return picture

    def _has_proportions(self, width: int, height: int) -> bool:
        return math.isclose(width / height, self.size[0] / self.size[1], rel_tol=_PROPORTION_TOLERANCE)


def _orientation(frame: av.VideoFrame) -> tuple[bool, tuple[int, ...]]:
    """Return whether a frame's display matrix transposes it, and which axes it then reverses."""
    a, b, c, d = _display_matrix(frame)
    angle = math.degrees(math.atan2(b, a))
    if abs(math.remainder(angle, 90)) > _ANGLE_TOLERANCE:
        raise BadEpisode(
            f"a video is turned by {angle:.0f} degrees, not by quarter turns. Export it upright."
        )
    transposed = abs(b) > abs(a)
    directions = (b, c) if transposed else (d, a)  # of the rows and of the columns, as shown
    return transposed, tuple(axis for axis, direction in enumerate(directions) if direction < 0)


def _display_matrix(frame: av.VideoFrame) -> tuple[float, float, float, float]:
    """Return the a, b, c and d by which the stored pixel (x, y) is shown at (ax + cy, bx + dy)."""
    try:
        # `frame.side_data` would tie the frame into a cycle, which keeps its memory until a collection.
        matrix = SideDataContainer(frame).get(Type.DISPLAYMATRIX)  # type: ignore[call-arg]
    except ValueError:  # PyAV lists no side data if one kind is new to it, as in an iPhone's spatial video
        angle = math.radians(-frame.rotation)
        return math.cos(angle), math.sin(angle), -math.sin(angle), math.cos(angle)
    if matrix is None:
        return 1, 0, 0, 1
    a, b, _, c, d, *_ = np.frombuffer(bytes(matrix), np.int32).tolist()
    return a, b, c, d
