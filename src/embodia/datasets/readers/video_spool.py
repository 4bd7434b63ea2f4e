"""This module turns a camera's messages of H.264 or H.265, in Annex B form, into a clip.

Such a stream is a series of NAL units. Each has a start code, and then a header that holds its type.
"""

import re
import uuid
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from embodia.datasets.episode import BadEpisode
from embodia.datasets.recording import Recording
from embodia.datasets.video.clip import Clip

_NAL_START = re.compile(b"\x00\x00\x01(?=(...))", re.DOTALL)  # with the unit's first three bytes
_FIRST_SLICE = 0x80  # this bit follows the header in the first slice of each picture


@dataclass(frozen=True)
class Codec:
    """A codec says how to read the type of a NAL unit, and what the types mean."""

    name: str
    suffix: str
    header_bytes: int
    type_shift: int
    type_mask: int
    parameters: Container[int]
    pictures: Container[int]
    keyframes: Container[int]
    leading_pictures: Container[int] = ()  # these follow a keyframe, and also need the pictures before it


H264 = Codec(
    name="H.264",
    suffix="h264",
    header_bytes=1,
    type_shift=0,
    type_mask=0b11111,
    parameters=(7,),
    pictures=range(1, 6),
    keyframes=(5,),
)
H265 = Codec(
    name="H.265",
    suffix="hevc",
    header_bytes=2,
    type_shift=1,
    type_mask=0b111111,
    parameters=(32, 33),
    pictures=range(32),
    keyframes=range(16, 22),
    leading_pictures=(8, 9),
)


def codec_named(format: str) -> Codec | None:
    """Return the codec that a message names, by its own name or an encoder's, such as libx264."""
    if re.search(r"[hx]\.?264", format, re.IGNORECASE):
        return H264
    if re.search(r"[hx]\.?265|hevc", format, re.IGNORECASE):
        return H265
    return None


class VideoSpool:
    """A spool copies one camera's stream to a scratch file, from the first keyframe on."""

    def __init__(self, scratch: Path, codec: Codec) -> None:
        self._path = scratch / f"{uuid.uuid4().hex}.{codec.suffix}"  # FFmpeg needs it for a short stream
        self._codec = codec
        self._has_parameters = False
        self._keyframes = 0
        self._frames = 0

    def add(self, data: bytes) -> bool:
        """Write one message's data if it can be decoded, and tell whether that added a frame."""
        codec = self._codec
        for unit in _NAL_START.finditer(data):
            start = unit[1]
            nal_type = (start[0] >> codec.type_shift) & codec.type_mask
            self._has_parameters |= nal_type in codec.parameters
            if nal_type not in codec.pictures:
                continue
            if not self._can_decode(nal_type):
                self._write(data[: unit.start()])  # parameters may come before the picture
                return False
            self._write(data)
            starts_frame = bool(start[codec.header_bytes] & _FIRST_SLICE)
            self._frames += starts_frame
            self._keyframes += starts_frame and nal_type in codec.keyframes
            return starts_frame
        self._write(data)
        return False

    def add_to(self, recording: Recording, name: str) -> None:
        """Add the video to a recording that has its frames' times, or list it there as unusable."""
        try:
            recording.pictures[name] = self._clip(name)
        except BadEpisode as error:
            recording.unusable[name] = str(error).removesuffix(".")
            return
        # Messages come in the order of decoding, and a clip gives its frames in the order of showing.
        recording.times[name] = np.sort(recording.times[name])

    def _clip(self, name: str) -> Clip:
        if not self._frames:
            raise BadEpisode(f"it has no {self._codec.name} keyframe with its parameters, in Annex B form.")
        clip = Clip(name, lambda: self._path.open("rb"))
        if len(clip) != self._frames:
            raise BadEpisode("it does not hold one frame in each message.")
        return clip

    def _can_decode(self, nal_type: int) -> bool:
        if nal_type in self._codec.keyframes:
            return self._has_parameters
        if nal_type in self._codec.leading_pictures:
            return self._keyframes > 1
        return self._keyframes > 0

    def _write(self, data: bytes) -> None:
        if self._has_parameters:
            with self._path.open("ab") as file:
                file.write(data)
