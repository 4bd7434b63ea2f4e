"""This module reads the pictures of a request, which are arrays or JPEG files, and writes such files."""

import io
from typing import Any

import numpy as np
from PIL import Image

from embodia.datasets import limits, stills
from embodia.datasets.episode import BadEpisode
from embodia.policies.remote import Malformed, wire

_JPEG_QUALITY = 90
_COLOURS = 3


def as_jpeg(picture: np.ndarray) -> bytes:
    """Encode RGB uint8 [height, width, 3] as a JPEG file."""
    file = io.BytesIO()
    Image.fromarray(picture).save(file, "JPEG", quality=_JPEG_QUALITY)
    return file.getvalue()


def read(key: str, value: Any) -> np.ndarray:
    """Decode the picture sent under `key` as uint8 [height, width, 3], or raise `Malformed`."""
    if isinstance(value, bytes):
        return _decoded(key, value)
    picture = wire.array(key, value)
    if picture.dtype == np.uint8 and picture.ndim == 1:  # OpenCV's encoder returns a file as an array
        return _decoded(key, picture.tobytes())
    has_channels_first = picture.ndim == 3 and picture.shape[0] == _COLOURS and picture.shape[2] != _COLOURS
    if has_channels_first:
        picture = picture.transpose(1, 2, 0)
    is_rgb = picture.dtype == np.uint8 and picture.shape[2:] == (_COLOURS,)
    if not is_rgb or max(picture.shape) > limits.LONGEST_SIDE:
        raise Malformed(
            f"'{key}' is {picture.dtype} {picture.shape}. Send RGB as uint8 (height, width, 3), "
            f"at most {limits.LONGEST_SIDE} a side, or a JPEG file."
        )
    return picture


def _decoded(key: str, file: bytes) -> np.ndarray:
    """Decode a JPEG or PNG file. A small file may not hold more pixels than a message of arrays could."""
    try:
        width, height = stills.size(file)
        if width * height * _COLOURS > wire.MAX_BYTES:
            raise BadEpisode(
                f"a picture of {width}x{height} is over {wire.MAX_BYTES >> 20} MiB when decoded."
            )
        return np.asarray(stills.decode(file))
    except (BadEpisode, OSError, SyntaxError, ValueError) as error:  # Pillow raises the last three
        cause = str(error).rstrip(".")
        raise Malformed(f"'{key}' cannot be used: {cause}. Send a whole JPEG file, or an array.") from error


def untiled(key: str, picture: np.ndarray) -> list[np.ndarray]:
    """Split NVIDIA's tiled picture into the wrist view and the two exterior views, all of one size.

    The halved views are doubled pixel by pixel, so halving them again gives back what was sent.
    """
    rows, columns, _ = picture.shape
    if rows % 3 or columns % 2:
        raise Malformed(f"'{key}' is {picture.shape}. Send one view above two halved ones, as in 540x640.")
    wrist, bottom = np.split(picture, [rows // 3 * 2])
    exteriors = [half.repeat(2, axis=0).repeat(2, axis=1) for half in np.split(bottom, 2, axis=1)]
    return [wrist, *exteriors]
