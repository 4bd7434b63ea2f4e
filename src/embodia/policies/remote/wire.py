"""openpi's frames: msgpack, in which a numpy array is a map with byte-string keys."""

import math
import re
from typing import Any

import msgpack
import numpy as np

from embodia.policies.remote import Malformed

MAX_BYTES = 32 << 20  # of a request; five 1080p pictures fit
_PLAIN_DTYPE = re.compile(r"[<>|=]?(b1|[iu][1248]|f[248])")
_MAX_ITEMS = 1 << 16  # a list of tiny items takes many times its size on the wire


def pack(message: dict[str, Any]) -> bytes:
    return msgpack.packb(message, default=_tagged)


def _tagged(value: Any) -> Any:
    if not isinstance(value, np.ndarray | np.generic) or not _PLAIN_DTYPE.fullmatch(value.dtype.str):
        raise TypeError(f"{type(value).__name__} cannot be sent")
    if isinstance(value, np.generic):
        return value.item()
    return {b"__ndarray__": True, b"data": value.tobytes(), b"dtype": value.dtype.str, b"shape": value.shape}


def unpack(frame: bytes | str) -> dict[str, Any]:
    """Arrays stay tagged until `array` is asked for them, so keys that nobody reads cannot do harm."""
    if isinstance(frame, str):
        raise Malformed("The message is text. Send msgpack in a binary frame.")
    containers = 0

    def counted(container: Any) -> Any:
        nonlocal containers
        containers += 1 + len(container)
        if containers > 4 * _MAX_ITEMS:
            raise ValueError("too many items; send pictures as arrays")
        return container

    try:
        message = msgpack.unpackb(
            frame, max_array_len=_MAX_ITEMS, max_map_len=_MAX_ITEMS, list_hook=counted, object_hook=counted
        )
    except (ValueError, msgpack.UnpackException) as error:
        raise Malformed(
            f"The message is not valid msgpack ({str(error) or type(error).__name__})."
        ) from error
    if not isinstance(message, dict):
        raise Malformed("The message must be a map.")
    return message


def scalar(value: Any) -> Any:
    """A numpy scalar as the plain value that it holds. Anything else is left."""
    return value.get(b"data") if isinstance(value, dict) and b"__npgeneric__" in value else value


def array(key: str, value: Any) -> np.ndarray:
    """The numbers sent under `key`, as an array, a list or a single one."""
    if not (isinstance(value, dict) and b"__ndarray__" in value):
        try:
            return np.asarray(_numbers(value))
        except (TypeError, ValueError) as error:
            raise Malformed(f"'{key}' must hold numbers, in rows of one length.") from error
    data, dtype, shape = (value.get(field) for field in (b"data", b"dtype", b"shape"))
    if not isinstance(dtype, str) or not _PLAIN_DTYPE.fullmatch(dtype):
        raise Malformed(f"'{key}' has the dtype {dtype!r:.20}. Send integers or floats.")
    if not (isinstance(shape, list) and len(shape) <= 8 and all(type(n) is int and n > 0 for n in shape)):
        raise Malformed(f"'{key}' is empty, or has no valid shape.")
    needed = math.prod(shape) * np.dtype(dtype).itemsize
    if not isinstance(data, bytes) or len(data) != needed:
        raise Malformed(f"'{key}' has the shape {tuple(shape)}, and its data are not {needed} bytes.")
    return np.frombuffer(data, dtype).reshape(shape)


def _numbers(value: Any, depth: int = 3) -> Any:
    if isinstance(value, list) and depth:
        return [_numbers(item, depth - 1) for item in value]
    if not isinstance(number := scalar(value), int | float):
        raise TypeError
    return number
