"""This module encodes and decodes openpi's frames.

A frame is msgpack, in which a numpy array is tagged: it is a map with byte-string keys.
"""

import math
import re
from typing import Any

import msgpack
import numpy as np

from embodia.policies.remote import Malformed

MAX_BYTES = 32 << 20  # the size limit of a request, in which five 1080p pictures fit
_PLAIN_DTYPE = re.compile(r"[<>|=]?(b1|[iu][1248]|f[248])")
_MAX_ITEMS = 1 << 16  # a list of tiny items takes many times its size on the wire
_MAX_TOTAL_ITEMS = 4 * _MAX_ITEMS  # in all the lists and maps of a message
_MAX_ARRAY_DIMS = 8
_MAX_LIST_DEPTH = 3  # enough for a picture


def pack(message: dict[str, Any]) -> bytes:
    """Encode a message, which may hold numpy arrays of numbers, as a frame."""
    return msgpack.packb(message, default=_tagged)


def _tagged(value: Any) -> Any:
    """Turn a numpy array into its tagged map, and a numpy scalar into a plain number."""
    if not isinstance(value, np.ndarray | np.generic) or not _PLAIN_DTYPE.fullmatch(value.dtype.str):
        raise TypeError(f"{type(value).__name__} cannot be sent")
    if isinstance(value, np.generic):
        return value.item()
    return {b"__ndarray__": True, b"data": value.tobytes(), b"dtype": value.dtype.str, b"shape": value.shape}


def unpack(frame: bytes | str) -> dict[str, Any]:
    """Decode a frame, or raise `Malformed`.

    Arrays stay tagged until `array` is asked for them, so keys that nobody reads cannot do harm.
    """
    if isinstance(frame, str):
        raise Malformed("The message is text. Send msgpack in a binary frame.")
    total_items = 0

    def counted(container: Any) -> Any:
        nonlocal total_items
        total_items += 1 + len(container)
        if total_items > _MAX_TOTAL_ITEMS:
            raise ValueError("too many items; send pictures as arrays")
        return container

    try:
        message = msgpack.unpackb(
            frame, max_array_len=_MAX_ITEMS, max_map_len=_MAX_ITEMS, list_hook=counted, object_hook=counted
        )
    except (ValueError, msgpack.UnpackException) as error:
        cause = str(error) or type(error).__name__
        raise Malformed(f"The message is not valid msgpack ({cause}).") from error
    if not isinstance(message, dict):
        raise Malformed("The message must be a map.")
    return message


def scalar(value: Any) -> Any:
    """Return the plain value in a tagged numpy scalar, and any other value as it is."""
    if isinstance(value, dict) and b"__npgeneric__" in value:
        return value.get(b"data")
    return value


def array(key: str, value: Any) -> np.ndarray:
    """Decode the value sent under `key`, which is an array, tagged or not, nested lists or a number."""
    if isinstance(value, np.ndarray):
        return value
    if isinstance(value, dict) and b"__ndarray__" in value:
        return _untagged(key, value)
    try:
        return np.asarray(_numbers(value))
    except (TypeError, ValueError) as error:
        raise Malformed(f"'{key}' must hold numbers, in rows of one length.") from error


def has_no_rows(value: Any) -> bool:
    """Tell whether a value is an empty list or an empty tagged array, which `array` refuses."""
    return value == [] or (isinstance(value, dict) and b"__ndarray__" in value and value.get(b"data") == b"")


def _untagged(key: str, tagged: dict[bytes, Any]) -> np.ndarray:
    """Check a tagged array's fields, and return a read-only view of its data."""
    data = tagged.get(b"data")
    dtype = tagged.get(b"dtype")
    shape = tagged.get(b"shape")
    if not isinstance(dtype, str) or not _PLAIN_DTYPE.fullmatch(dtype):
        raise Malformed(f"'{key}' has the dtype {dtype!r:.20}. Send integers or floats.")
    if not isinstance(shape, list) or not _is_valid_shape(shape):
        raise Malformed(f"'{key}' is empty, or has no valid shape.")
    needed = math.prod(shape) * np.dtype(dtype).itemsize
    if not isinstance(data, bytes) or len(data) != needed:
        raise Malformed(f"'{key}' has the shape {tuple(shape)}, and its data are not {needed} bytes.")
    return np.frombuffer(data, dtype).reshape(shape)


def _is_valid_shape(shape: list[Any]) -> bool:
    return len(shape) <= _MAX_ARRAY_DIMS and all(type(size) is int and size > 0 for size in shape)


def _numbers(value: Any, depth: int = _MAX_LIST_DEPTH) -> Any:
    """Return nested lists of plain numbers. Raise `TypeError` for any other item, or for deeper nesting."""
    if isinstance(value, list) and depth > 0:
        return [_numbers(item, depth - 1) for item in value]
    number = scalar(value)
    if not isinstance(number, int | float):
        raise TypeError
    return number
