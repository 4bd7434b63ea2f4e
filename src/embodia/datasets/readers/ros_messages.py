"""This module turns decoded ROS messages into rows of numbers, texts and pictures."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import av
import numpy as np

from embodia.datasets import limits
from embodia.datasets.episode import BadEpisode

IMAGE_TYPES = ("sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage")

# Each encoding has its bytes per pixel, and where red, green and blue lie among them.
_ENCODINGS = {
    "rgb8": (3, [0, 1, 2]),
    "bgr8": (3, [2, 1, 0]),
    "rgba8": (4, [0, 1, 2]),
    "bgra8": (4, [2, 1, 0]),
    "mono8": (1, [0, 0, 0]),
    # USB cameras send YUV 4:2:2, for which the two places are those of luma and chroma.
    "yuv422_yuy2": (2, [0, 1]),
    "yuyv": (2, [0, 1]),
    "yuv422": (2, [1, 0]),
    "uyvy": (2, [1, 0]),
}
_YUV_BYTES_PER_PIXEL = 2
_IMAGE_SIGNATURES = (b"\xff\xd8", b"\x89P")  # the first two bytes of a JPEG and of a PNG file
_SKIPPED_FIELDS = ("header", "layout", "__msgtype__")

# A field is its path, its value, and the names of its columns if they have any.
Field = tuple[str, np.ndarray | str, tuple[str, ...]]


def header_time(message: Any) -> int:
    """Return the time in a message's header in nanoseconds, or 0 if it has none."""
    stamp = getattr(getattr(message, "header", None), "stamp", None)
    if stamp is None or not hasattr(stamp, "nanosec"):
        return 0
    return stamp.sec * 10**9 + stamp.nanosec


def fields(message: Any, path: str, joint_names: tuple[str, ...] = ()) -> Iterator[Field]:
    """Yield every text and every row of numbers in a message, under dotted paths that start with `path`.

    Joint names, from this message or from one around it, label each row that has as many numbers.
    """
    values = {
        field.name: getattr(message, field.name)
        for field in dataclasses.fields(message)
        if field.name not in _SKIPPED_FIELDS and not field.name.isupper()  # constants are in capitals
    }
    if len(values) > 1 and all(isinstance(value, int | float) for value in values.values()):
        yield path, np.array(list(values.values()), float), tuple(values)  # a vector or a quaternion
        return
    own_names = values.get("name", values.get("joint_names"))
    if isinstance(own_names, list) and all(isinstance(name, str) for name in own_names):
        joint_names = tuple(own_names)
    for name, value in values.items():
        if name == "points" and joint_names and isinstance(value, list):
            value = value[-1] if value else None  # a joint trajectory stands for the point where it ends
        if isinstance(value, str):
            yield f"{path}.{name}", value, ()
        elif isinstance(value, int | float | np.ndarray) and np.size(value):
            labels = joint_names if np.size(value) == len(joint_names) else ()
            yield f"{path}.{name}", np.atleast_1d(value), labels
        elif dataclasses.is_dataclass(value):
            yield from fields(value, f"{path}.{name}", joint_names)
        elif isinstance(value, list) and 0 < len(value) <= limits.WIDEST_STREAM:
            yield from _list_fields(value, f"{path}.{name}")


def _list_fields(items: list[Any], path: str) -> Iterator[Field]:
    """Yield a row for each numeric field of a list of messages, such as one message for each motor.

    The columns go by each message's `name`, or by its position if the names are missing or repeated.
    """
    if not dataclasses.is_dataclass(items[0]) or hasattr(items[0], "header"):
        return  # items with headers, as in /tf, describe different things from one message to the next
    item_names = [str(getattr(item, "name", "")) for item in items]
    positions = list(map(str, range(len(items))))
    if "" in item_names or len(set(item_names)) < len(item_names):
        item_names = positions
    rows: dict[str, dict[str, float]] = defaultdict(dict)
    for item_name, item in zip(item_names, items, strict=True):
        for stream, column, number in _item_numbers(item, item_name, path):
            rows[stream][column] = number
    for stream, row in rows.items():
        labels = () if list(row) == positions else tuple(row)
        yield stream, np.array(list(row.values()), float), labels


def _item_numbers(item: Any, item_name: str, path: str) -> Iterator[tuple[str, str, float]]:
    """Yield each number in one message of a list, with the stream and the column that it goes to."""
    for stream, value, labels in fields(item, path):
        if isinstance(value, str):
            continue
        if stream == path:  # the item is nothing but numbers, and each of them gets a stream
            for label, number in zip(labels, value, strict=True):
                yield f"{path}.{label}", item_name, number
        elif len(value) == 1:
            yield stream, item_name, value[0]
        else:
            for suffix, number in zip(labels or range(len(value)), value, strict=True):
                yield stream, f"{item_name}.{suffix}", number


def why_no_picture(message: Any) -> str | None:
    """Return why an Image or a CompressedImage cannot be read, or None if it can."""
    if _is_raw_image(message):
        if message.encoding in _ENCODINGS:
            return None
        return f"its encoding is {message.encoding}, and these are read: {', '.join(_ENCODINGS)}"
    if bytes(message.data[:2]) in _IMAGE_SIGNATURES and "16UC1" not in message.format:  # 16UC1 is depth
        return None
    return f"its format is {message.format}, and only JPEG and PNG colour images are read"


def picture(message: Any) -> np.ndarray | bytes:
    """Return an Image as uint8 RGB of [height, width, 3], or a CompressedImage as the bytes of its file."""
    reason = why_no_picture(message)
    if reason:
        raise BadEpisode(f"a picture is unusable: {reason}.")
    if not _is_raw_image(message):
        return message.data.tobytes()
    limits.check_picture(message.width, message.height)
    bytes_per_pixel, channel_order = _ENCODINGS[message.encoding]
    padded_rows = message.data.reshape(message.height, message.step)
    rows = padded_rows[:, : message.width * bytes_per_pixel]
    pixels = rows.reshape(message.height, message.width, bytes_per_pixel)[..., channel_order]
    if bytes_per_pixel == _YUV_BYTES_PER_PIXEL:
        return av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "yuyv422").to_ndarray(format="rgb24")
    return pixels


def _is_raw_image(message: Any) -> bool:
    return hasattr(message, "encoding")
