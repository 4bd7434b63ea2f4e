"""ROS messages as rows of numbers, texts and pictures."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import av
import numpy as np

from embodia.datasets import limits
from embodia.datasets.episode import BadEpisode

IMAGE_TYPES = ("sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage")
_CHANNELS = {  # bytes in a pixel, and where red, green and blue lie among them
    "rgb8": (3, [0, 1, 2]),
    "bgr8": (3, [2, 1, 0]),
    "rgba8": (4, [0, 1, 2]),
    "bgra8": (4, [2, 1, 0]),
    "mono8": (1, [0, 0, 0]),
    "yuv422_yuy2": (2, [0, 1]),  # or brightness and colour, as USB cameras send them
    "yuyv": (2, [0, 1]),
    "yuv422": (2, [1, 0]),
    "uyvy": (2, [1, 0]),
}

# A field's path, its value, and its columns' names if they have any.
Field = tuple[str, np.ndarray | str, tuple[str, ...]]


def header_time(message: Any) -> int:
    """Nanoseconds, or 0 if it has none."""
    stamp = getattr(getattr(message, "header", None), "stamp", None)
    return stamp.sec * 10**9 + stamp.nanosec if stamp is not None and hasattr(stamp, "nanosec") else 0


def fields(message: Any, path: str, joints: tuple[str, ...] = ()) -> Iterator[Field]:
    values = {f.name: getattr(message, f.name) for f in dataclasses.fields(message)}
    # Constants are fields too, in capitals.
    values = {
        k: v for k, v in values.items() if k not in ("header", "layout", "__msgtype__") and not k.isupper()
    }
    if len(values) > 1 and all(isinstance(value, int | float) for value in values.values()):
        yield path, np.array(list(values.values()), float), tuple(values)  # a vector or a quaternion
        return
    names = values.get("name", values.get("joint_names"))
    joints = tuple(names) if isinstance(names, list) and all(isinstance(n, str) for n in names) else joints
    for name, value in values.items():
        if name == "points" and joints and isinstance(value, list):  # of a trajectory, where it ends
            value = value[-1] if value else None
        if isinstance(value, str):
            yield f"{path}.{name}", value, ()
        elif isinstance(value, int | float | np.ndarray) and np.size(value):
            yield f"{path}.{name}", np.atleast_1d(value), joints if np.size(value) == len(joints) else ()
        elif dataclasses.is_dataclass(value):
            yield from fields(value, f"{path}.{name}", joints)
        elif isinstance(value, list) and 0 < len(value) <= limits.WIDEST_STREAM:
            yield from _side_by_side(value, f"{path}.{name}")


def _side_by_side(items: list[Any], path: str) -> Iterator[Field]:
    """A list of messages, such as one for each motor. Columns go by each one's `name`, or else its place."""
    if not dataclasses.is_dataclass(items[0]) or hasattr(items[0], "header"):
        return  # those with headers, as in /tf, are of other things in each message
    names = [str(getattr(item, "name", "")) for item in items]
    places = list(map(str, range(len(items))))
    if "" in names or len(set(names)) < len(names):
        names = places
    streams: dict[str, dict[str, float]] = defaultdict(dict)
    for name, item in zip(names, items, strict=True):
        for stream, value, labels in fields(item, path):
            if isinstance(value, str):
                continue
            if stream == path:  # the item is nothing but numbers
                for label, number in zip(labels, value, strict=True):
                    streams[f"{path}.{label}"][name] = number
            else:
                columns = [f"{name}.{label}" for label in labels or range(len(value))]
                streams[stream].update(zip(columns if len(value) > 1 else [name], value, strict=True))
    for stream, row in streams.items():
        yield stream, np.array(list(row.values()), float), () if list(row) == places else tuple(row)


def why_no_picture(message: Any) -> str | None:
    if hasattr(message, "encoding"):
        known = f"its encoding is {message.encoding}, and these are read: {', '.join(_CHANNELS)}"
        return None if message.encoding in _CHANNELS else known
    is_file = bytes(message.data[:2]) in (b"\xff\xd8", b"\x89P") and "16UC1" not in message.format
    return (
        None if is_file else f"its format is {message.format}, and only JPEG and PNG colour images are read"
    )


def picture(message: Any) -> np.ndarray | bytes:
    if reason := why_no_picture(message):
        raise BadEpisode(f"a picture is unusable: {reason}.")
    if not hasattr(message, "encoding"):
        return message.data.tobytes()
    limits.check_picture(message.width, message.height)
    depth, order = _CHANNELS[message.encoding]
    rows = message.data.reshape(message.height, message.step)[:, : message.width * depth]  # rows are padded
    pixels = rows.reshape(message.height, message.width, depth)[..., order]
    if depth == 2:
        return av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "yuyv422").to_ndarray(format="rgb24")
    return pixels
