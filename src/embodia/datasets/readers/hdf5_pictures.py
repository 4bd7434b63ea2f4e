"""This module tells which arrays of an HDF5 file hold pictures, and reads them as RGB."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import h5py
import numpy as np

from embodia.datasets import limits, stills
from embodia.datasets.pictures import Stills
from embodia.datasets.recording import DEPTH

RAW_PICTURES_NDIM = 4  # [frames, height, width, channels], or with the channels second

_BYTES_KINDS = "SO"  # NumPy's codes for byte strings, of fixed and of varying length
_IMAGE_SIGNATURES = (b"\xff\xd8\xff", b"\x89PN")  # the first three bytes of a JPEG and of a PNG file
_COLOUR_CHANNELS = (3, 4)
_CHANNELS = (1, 3, 4)
_SHORTEST_SIDE = 16  # pixels. A smaller array is more likely a stack of matrices or of key points
_FRAMES_SAMPLED = 5
_WHITE = 255
_BRIGHTEST_FRACTION = 2  # floats run from 0 to 1, and a renderer may overshoot that
# These patterns match the names under which simulators store other things in the shape of a picture.
_OTHER_CONTENTS = {
    "point clouds": r"point_?cloud",
    "depth maps": r"depth(?!.*(rgb|color)$)|distance_to|rgbd$|position(segmentation)?$",
    "segmentation masks": r"(seg|mask)(?!.*(rgb|color)$)",
    "surface normals": r"normals?$",
    "optical flow": r"(flow|motion_vectors)$",
}


class NotRgb(Exception):
    """This error says why an array in the shape of pictures cannot be read as RGB."""


def footage(name: str, array: h5py.Dataset, may_be_jpeg: bool) -> Stills | None:
    """Return an array's pictures, or None for plain numbers. Raise `NotRgb` for depth and the like."""
    if _holds_files(array, may_be_jpeg):
        if len(array) and stills.is_depth(bytes(array[0])):
            raise NotRgb(DEPTH)
        return Stills(len(array), partial(_read_files, array))
    is_raw = array.ndim == RAW_PICTURES_NDIM and array.dtype.kind in "iuf"
    is_plain_colour = is_raw and array.dtype == np.uint8 and array.shape[-1] in _COLOUR_CHANNELS
    if not is_plain_colour:
        for contents, pattern in _OTHER_CONTENTS.items():
            if array.ndim > 2 and re.search(pattern, name, re.IGNORECASE):
                if np.prod(array.shape[1:]) <= limits.WIDEST_STREAM:
                    return None
                raise NotRgb(f"it holds {contents}, and only RGB pictures are stored")
        if not is_raw or sorted(array.shape[1:])[1] < _SHORTEST_SIDE:
            return None
    channels_first = array.shape[-1] not in _CHANNELS and array.shape[1] in _CHANNELS
    height, width, channels = np.roll(array.shape[1:], -1 if channels_first else 0)
    limits.check_picture(width, height)
    if channels not in _CHANNELS or (channels == 1 and array.dtype != np.uint8):
        raise NotRgb(f"its pictures are {channels}-channel {array.dtype}, and only RGB pictures are stored")
    return Stills(len(array), partial(_read_pixels, array, channels_first, _scale_to_bytes(array)))


def _holds_files(array: h5py.Dataset, may_be_jpeg: bool) -> bool:
    """Tell whether each row of an array is an image file."""
    if array.ndim == 2:
        return may_be_jpeg and array.dtype == np.uint8
    holds_bytes = array.ndim == 1 and array.dtype.kind in _BYTES_KINDS
    return holds_bytes and len(array) > 0 and _is_image_file(array[0])


def _is_image_file(row: Any) -> bool:
    return isinstance(row, bytes | np.ndarray) and bytes(row[:3]) in _IMAGE_SIGNATURES


def _scale_to_bytes(array: h5py.Dataset) -> int:
    """Return the factor that takes pixels to the range of a byte, judging by a few of the pictures."""
    if array.dtype == np.uint8 or not len(array):
        return 1
    _check_chunk(array)
    rows = np.unique(np.linspace(0, len(array) - 1, _FRAMES_SAMPLED).astype(int))
    extremes = [
        (picture.min(), picture.max()) for picture in map(np.nan_to_num, (array[row] for row in rows))
    ]
    darkest = np.min(extremes)
    brightest = np.max(extremes)
    if darkest < -1 / _WHITE or brightest > _WHITE + 1:
        raise NotRgb(
            f"its pixels run from {darkest:.3g} to {brightest:.3g}, so they are normalised or no colours. "
            "Record them from 0 to 1, or to 255"
        )
    return _WHITE if array.dtype.kind == "f" and brightest <= _BRIGHTEST_FRACTION else 1


def _read_pixels(array: h5py.Dataset, channels_first: bool, scale: int) -> Iterator[np.ndarray]:
    """Yield each picture as uint8 [height, width, 3]."""
    for row in _rows(array):
        picture = np.moveaxis(row, 0, -1) if channels_first else row
        picture = picture.repeat(3, axis=-1) if picture.shape[-1] == 1 else picture[..., :3]  # without alpha
        if picture.dtype != np.uint8:
            scaled = np.nan_to_num(picture.astype(np.float32)) * scale
            picture = scaled.round().clip(0, _WHITE).astype(np.uint8)
        yield picture


def _read_files(array: h5py.Dataset) -> Iterator[bytes]:
    for row in _rows(array):
        yield row.tobytes() if isinstance(row, np.generic) else bytes(row)


def _rows(array: h5py.Dataset) -> Iterator[Any]:
    """Yield the rows, reading a whole chunk at a time so that none is unzipped twice."""
    _check_chunk(array)
    for start in range(0, len(array), _rows_per_chunk(array)):
        yield from array[start : start + _rows_per_chunk(array)]


def _rows_per_chunk(array: h5py.Dataset) -> int:
    return array.chunks[0] if array.chunks else 1


def _check_chunk(array: h5py.Dataset) -> None:
    size = _rows_per_chunk(array) * array.nbytes // max(len(array), 1)
    limits.check_record(f"a chunk of '{array.name}'", size)
