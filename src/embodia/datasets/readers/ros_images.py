"""This module turns ROS's camera messages into RGB pictures, as cv_bridge and image_transport read them."""

import re
from typing import Any

import av
import numpy as np

from embodia.datasets import limits, stills
from embodia.datasets.episode import BadEpisode
from embodia.datasets.readers import ros_messages, video_spool

# These types come from sensor_msgs, foxglove_msgs, ffmpeg_image_transport and the like.
_CAMERA_TYPES = ("/Image", "/RawImage", "/CompressedImage", "/CompressedVideo", "/FFMPEGPacket")
_CODEC_OF_TYPE = {"h264_msgs/msg/Packet": "h264", "theora_image_transport/msg/Packet": "theora"}

# Each encoding of 8 bits has its channels, in order. Those of 16 bits are read by their high bytes.
_CHANNELS = {
    "rgb8": "rgb",
    "bgr8": "bgr",
    "rgba8": "rgba",
    "bgra8": "bgra",
    "mono8": "y",
    "8uc1": "y",
    "8uc3": "rgb",  # these two name no order, so `picture` decides it
    "8uc4": "rgba",
    "yuv422_yuy2": "yc",  # luma and chroma
    "yuyv": "yc",
    "yuv422": "cy",
    "uyvy": "cy",
    **{f"bayer_{pattern}8": "y" for pattern in ("rggb", "bggr", "gbrg", "grbg")},
}
_WITHOUT_ORDER = ("8uc3", "8uc4")
_SEMI_PLANAR = {"nv12": 2, "nv21": 2, "nv24": 1}  # with the side of the square of pixels that share chroma
_COLOUR = re.compile(r"(rgb|bgr)a?(8|16)")
_SIXTEEN_BITS = re.compile(r"((rgb|bgr)a?|bayer_....)16")
_DEPTH = re.compile(r"\b(mono16|(16[us]|32[fs]|64f)c1|compresseddepth)\b")

_JPEG_SIGNATURE = b"\xff\xd8"
_PNG_SIGNATURE = b"\x89PNG"
_HEADER_BYTES = 32  # enough to tell what kind of picture a file holds


def is_camera(message: Any) -> bool:
    """Tell whether a message holds a picture, or a packet of video."""
    if not isinstance(getattr(message, "data", None), np.ndarray):
        return False
    type_name = message.__msgtype__
    has_format = hasattr(message, "format") or hasattr(message, "encoding")
    return type_name in _CODEC_OF_TYPE or (has_format and type_name.endswith(_CAMERA_TYPES))


def capture_time(message: Any) -> int:
    """Return when a picture was taken, in nanoseconds, or 0. Foxglove's types have no header."""
    return ros_messages.header_time(message) or ros_messages.nanoseconds(getattr(message, "timestamp", None))


def codec(message: Any) -> video_spool.Codec | None:
    """Return the codec of a packet of video, or None for a message that holds a whole picture."""
    return None if _is_raw(message) else video_spool.codec_named(_format(message))


def names_no_order(message: Any) -> bool:
    """Tell whether a picture has colours, and does not say in which order."""
    return _is_raw(message) and _encoding(message) in _WITHOUT_ORDER


def why_no_picture(message: Any) -> str | None:
    """Return why a camera's message cannot be read, or None if it can."""
    format = _format(message)
    start = b"" if _is_raw(message) else message.data[:_HEADER_BYTES].tobytes()
    if _DEPTH.search(format.lower()) or stills.is_depth(start):
        return f"it holds depth or another measurement ({format}), and only colour and 8-bit grey are stored"
    if _is_raw(message):
        return _why_no_raw_picture(message)
    if start.startswith((_JPEG_SIGNATURE, _PNG_SIGNATURE)) or codec(message):
        return None
    if re.search("jpe?g|png", format, re.IGNORECASE):
        return f"a message is damaged: its format is '{format}', and its data is neither JPEG nor PNG"
    return f"its format is '{format}', and only JPEG, PNG, H.264 and H.265 are read"


def picture(message: Any) -> np.ndarray:
    """Return a message's picture as uint8 [height, width, 3]. Ask `why_no_picture` first.

    If red and blue are swapped here, the picture is marked, so that a card's `colour` does not undo that.
    """
    encoding = _as_8_bits(_encoding(message))
    if names_no_order(message):
        return stills.from_bgr(_raw_picture(message))
    if _is_raw(message):
        pixels = _raw_picture(message)
        return pixels.view(stills.KnownRgb) if encoding.startswith("bgr") else pixels
    pixels = stills.decode(message.data.tobytes())
    _, has_details, details = _format(message).partition(";")
    if encoding.startswith("bayer") and not re.search("compressed (mono|bgr|rgb)", details):
        return _convert(pixels[..., 0], encoding)
    # OpenCV writes a true picture from BGR. Unless the format says that it was given that, it was given RGB.
    if _COLOUR.fullmatch(encoding) and has_details and "compressed bgr" not in details:
        return pixels[..., ::-1].view(stills.KnownRgb)
    return pixels


def _is_raw(message: Any) -> bool:
    return hasattr(message, "step")


def _format(message: Any) -> str:
    """Return what a message says of its data, such as "bgr8" or "rgb8; jpeg compressed bgr8"."""
    return _CODEC_OF_TYPE.get(message.__msgtype__) or getattr(
        message, "format", getattr(message, "encoding", "")
    )


def _encoding(message: Any) -> str:
    """Return the encoding of a raw picture, or that which a compressed one had before."""
    return _format(message).partition(";")[0].strip().lower()


def _as_8_bits(encoding: str) -> str:
    return _SIXTEEN_BITS.sub(r"\g<1>8", encoding)


def _why_no_raw_picture(message: Any) -> str | None:
    encoding = _encoding(message)
    if _as_8_bits(encoding) not in _CHANNELS and encoding not in _SEMI_PLANAR:
        return f"its encoding is '{message.encoding}', and only RGB, BGR, grey, Bayer and YUV are read"
    rows, row_bytes, step = _layout(message)
    if not 0 < row_bytes <= step or not 0 < rows * step == len(message.data):
        return (
            f"a message is damaged: {len(message.data):,} bytes in rows of {message.step:,} are no "
            f"{message.width}x{message.height} picture in {message.encoding}"
        )
    return None


def _layout(message: Any) -> tuple[int, int, int]:
    """Return a raw picture's number of rows, the bytes of a row's pixels, and those with its padding."""
    encoding = _encoding(message)
    if encoding in _SEMI_PLANAR:  # rows of chroma follow those of luma
        rows = message.height + 2 * message.height // _SEMI_PLANAR[encoding] ** 2
        is_unpadded = rows * message.width == len(message.data)  # drivers disagree on what `step` counts
        return rows, message.width, message.width if is_unpadded else message.step
    bytes_per_channel = 2 if _SIXTEEN_BITS.fullmatch(encoding) else 1
    channels = len(_CHANNELS[_as_8_bits(encoding)])
    return message.height, message.width * channels * bytes_per_channel, message.step


def _raw_picture(message: Any) -> np.ndarray:
    limits.check_picture(message.width, message.height)
    encoding = _encoding(message)
    row_count, row_bytes, step = _layout(message)
    rows = message.data.reshape(row_count, step)[:, :row_bytes]
    if encoding in _SEMI_PLANAR:
        return _from_semi_planar(rows[: message.height], rows[message.height :], encoding)
    if _SIXTEEN_BITS.fullmatch(encoding):
        high_byte = 0 if getattr(message, "is_bigendian", False) else 1
        rows = rows[:, high_byte::2]
        encoding = _as_8_bits(encoding)
    if encoding.startswith("bayer"):
        return _convert(rows, encoding)
    channels = _CHANNELS[encoding]
    pixels = rows.reshape(message.height, message.width, len(channels))
    if "c" in channels:
        return _convert(pixels[..., [channels.index("y"), channels.index("c")]], "yuyv422")
    return pixels[..., [0, 0, 0] if channels == "y" else [channels.index(colour) for colour in "rgb"]]


def _from_semi_planar(luma: np.ndarray, chroma_rows: np.ndarray, encoding: str) -> np.ndarray:
    side = _SEMI_PLANAR[encoding]
    _check_even(luma, encoding)
    chroma = chroma_rows.reshape(len(luma) // side, -1, 2).repeat(side, axis=0).repeat(side, axis=1)
    u, v = (1, 0) if encoding == "nv21" else (0, 1)
    return _convert(np.stack([luma, chroma[..., u], chroma[..., v]]), "yuv444p")


def _convert(pixels: np.ndarray, pixel_format: str) -> np.ndarray:
    """Convert pixels in one of FFmpeg's formats to RGB. YUV is taken as BT.601, as OpenCV takes it."""
    if pixel_format != "yuv444p":
        _check_even(pixels, pixel_format)
    return av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), pixel_format).to_ndarray(format="rgb24")


def _check_even(pixels: np.ndarray, encoding: str) -> None:
    height, width = pixels.shape[:2]
    if height % 2 or width % 2:
        raise BadEpisode(f"a picture is {width}x{height}, and {encoding} needs an even width and height.")
