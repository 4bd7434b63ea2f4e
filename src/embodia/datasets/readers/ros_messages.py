"""This module turns decoded ROS messages into rows of numbers, texts and trajectories."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from embodia.datasets import limits


@dataclasses.dataclass(frozen=True)
class Trajectory:
    """A trajectory is the timed points of one JointTrajectory, or of a message that is built like one."""

    stamp: int  # when it starts, in nanoseconds. Zero means as soon as it arrives
    joint_names: tuple[str, ...]
    points: list[Any]


@dataclasses.dataclass(frozen=True)
class Unread:
    """This value stands for a field that fits no table."""

    reason: str


# A field is its path, its value, and the names of its columns if they have any.
Field = tuple[str, np.ndarray | str | Trajectory | Unread, tuple[str, ...]]
Row = tuple[str, np.ndarray, tuple[str, ...]]  # a field that holds numbers

_SKIPPED_FIELDS = ("header", "layout")


def nanoseconds(time: Any) -> int:
    """Return a ROS time or duration in nanoseconds, or 0 for anything else."""
    return time.sec * 10**9 + time.nanosec if hasattr(time, "nanosec") else 0


def header_time(message: Any) -> int:
    """Return the time in a message's header in nanoseconds, or 0 if it has none."""
    return nanoseconds(getattr(getattr(message, "header", None), "stamp", None))


def time_from_start(point: Any) -> float:
    """Return the seconds from the start of a trajectory to one of its points."""
    return nanoseconds(getattr(point, "time_from_start", None)) / 1e9


def fields(message: Any, path: str, joint_names: tuple[str, ...] = ()) -> Iterator[Field]:
    """Yield every text, row of numbers and trajectory in a message, under dotted paths from `path`.

    Joint names, from this message or from one around it, label each row that has as many numbers.
    """
    values = {
        field.name: getattr(message, field.name)
        for field in dataclasses.fields(message)
        if field.name not in _SKIPPED_FIELDS and field.default is dataclasses.MISSING  # or it is a constant
    }
    if len(values) > 1 and all(isinstance(value, int | float) for value in values.values()):
        yield path, np.array(list(values.values()), float), tuple(values)  # a vector or a quaternion
        return
    own_names = values.get("name", values.get("joint_names"))
    if isinstance(own_names, list) and all(isinstance(name, str) for name in own_names):
        joint_names = tuple(own_names)
    for name, value in values.items():
        if name == "points" and "joint_names" in values and isinstance(value, list):
            yield f"{path}.{name}", Trajectory(header_time(message), joint_names, value), ()
        elif isinstance(value, str):
            yield f"{path}.{name}", value, ()
        elif isinstance(value, int | float | np.ndarray) and np.size(value):
            labels = joint_names if np.size(value) == len(joint_names) else ()
            yield f"{path}.{name}", np.atleast_1d(value), labels
        elif dataclasses.is_dataclass(value):
            yield from fields(value, f"{path}.{name}", joint_names)
        elif isinstance(value, list) and value and dataclasses.is_dataclass(value[0]):
            yield from _list_fields(value, f"{path}.{name}")


def _list_fields(items: list[Any], path: str) -> Iterator[Field]:
    """Yield a row for each numeric field of a list of messages, such as one message for each motor.

    The columns go by each message's `name`, or by its position if the names are missing or repeated.
    """
    if hasattr(items[0], "header"):  # such items, as in /tf, differ from one message to the next
        yield path, Unread("it is a list of messages that each have a header of their own"), ()
        return
    if len(items) > limits.WIDEST_STREAM:
        yield path, Unread(f"it is a list of over {limits.WIDEST_STREAM:,} messages"), ()
        return
    item_names = [str(getattr(item, "name", "")) for item in items]
    positions = list(map(str, range(len(items))))
    if "" in item_names or len(set(item_names)) < len(item_names):
        item_names = positions
    rows: dict[str, dict[str, float]] = defaultdict(dict)
    for item_name, item in zip(item_names, items, strict=True):
        for stream, value, labels in fields(item, path):
            if isinstance(value, np.ndarray):
                for target, column, number in _item_numbers((stream, value, labels), item_name, path):
                    rows[target][column] = number
            elif isinstance(value, Trajectory):
                yield stream, Unread("it is one of a list of trajectories"), ()
            elif isinstance(value, Unread):
                yield stream, value, ()
    for stream, row in rows.items():
        labels = () if list(row) == positions else tuple(row)
        yield stream, np.array(list(row.values()), float), labels


def _item_numbers(field: Row, item_name: str, path: str) -> Iterator[tuple[str, str, float]]:
    """Yield each number in one field of a list's item, with the stream and the column that it goes to."""
    stream, value, labels = field
    if stream == path:  # the item is nothing but numbers, and each of them gets a stream
        for label, number in zip(labels, value, strict=True):
            yield f"{path}.{label}", item_name, number
    elif len(value) == 1:
        yield stream, item_name, value[0]
    else:
        for suffix, number in zip(labels or range(len(value)), value, strict=True):
            yield stream, f"{item_name}.{suffix}", number


def point_rows(trajectory: Trajectory, point: Any, path: str) -> Iterator[Row]:
    """Yield each row of numbers in one point of the trajectory at `path`."""
    for stream, value, labels in fields(point, path, trajectory.joint_names):
        if isinstance(value, np.ndarray):
            yield stream, value, labels
