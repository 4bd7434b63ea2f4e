"""This module follows planned trajectories as a controller does, which gives the command at every moment.

All times are in seconds, on the bag's clock.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from embodia.datasets import angles, limits
from embodia.datasets.readers import ros_messages
from embodia.datasets.readers.ros_messages import Trajectory
from embodia.datasets.recording import Recording

_SAMPLES_PER_SECOND = 1000  # so many that holding a sample until the next is as good as interpolating
_LONGEST_DELAY = 0.5  # a plan that arrives later than this after its start is joined where it is by then
_QUATERNION_SIZE = 4

type _Points = tuple[np.ndarray, np.ndarray]  # one column's times and values
type _Column = str | int  # a column's label, or its position if it has none


@dataclass(frozen=True)
class Plan:
    """A plan is a trajectory that has been placed on the bag's clock."""

    trajectory: Trajectory
    start: float  # the time that its points count from
    arrival: float

    @property
    def takeover(self) -> float:
        """The time at which this plan replaces the one before it."""
        return self.start if self.arrival - self.start < _LONGEST_DELAY else self.arrival


def add_streams(recording: Recording, path: str, plans: list[Plan], end: float) -> None:
    """Add a stream for each field of the plans' points, such as their positions, which runs up to `end`."""
    first = min(plan.takeover for plan in plans)
    duration = max(end - first, 0)
    rate = min(_SAMPLES_PER_SECOND, limits.MOST_FRAMES / max(duration, 1))
    times = first + np.arange(int(np.ceil(duration * rate)) + 1) / rate
    stops = {number: None for number, plan in enumerate(plans) if not plan.trajectory.points}
    for stream, columns in sorted(_points_by_column(plans, path).items()):
        if not recording.admits(stream, len(columns)):
            continue
        labels = [column for column in columns if isinstance(column, str)]
        if 0 < len(labels) < len(columns):
            recording.unusable[stream] = "some of its points do not have a value for each joint"
            continue
        table = np.stack([_follow(plans, {**points, **stops}, times) for points in columns.values()], axis=1)
        if _holds_quaternions(stream, len(columns)):
            quaternions = table.reshape(len(table), -1, _QUATERNION_SIZE)
            norms = np.linalg.norm(quaternions, axis=2, keepdims=True)
            np.divide(quaternions, norms, out=quaternions, where=norms > 0)
        recording.numbers[stream] = table
        recording.times[stream] = times
        if labels:
            recording.labels[stream] = labels


def _holds_quaternions(stream: str, width: int) -> bool:
    return stream.endswith((".rotation", ".orientation")) and width % _QUATERNION_SIZE == 0


def _points_by_column(plans: list[Plan], path: str) -> dict[str, dict[_Column, dict[int, _Points]]]:
    """Return, for each column of each stream, its points in each plan that has it, by the plan's number."""
    streams: dict[str, dict[_Column, dict[int, _Points]]] = defaultdict(lambda: defaultdict(dict))
    last_rows: dict[str, np.ndarray] = {}
    for number, plan in enumerate(plans):
        pairs: dict[tuple[str, _Column], list[tuple[float, float]]] = defaultdict(list)
        for point in plan.trajectory.points:
            time = plan.start + ros_messages.time_from_start(point)
            for stream, row, labels in ros_messages.point_rows(plan.trajectory, point, path):
                if stream.endswith(".time_from_start"):
                    continue
                if _holds_quaternions(stream, len(row)):
                    row = last_rows[stream] = _with_signs_of(last_rows.get(stream, row), row)
                columns: Sequence[_Column] = labels or range(len(row))
                for column, value in zip(columns, row, strict=True):
                    pairs[stream, column].append((time, value))
        for (stream, column), points in pairs.items():
            times, values = np.array(points, float).T
            streams[stream][column][number] = (np.maximum.accumulate(times), values)
    return streams


def _with_signs_of(previous: np.ndarray, row: np.ndarray) -> np.ndarray:
    """Return a row's quaternions as q or -q, whichever is the short way from the previous row's."""
    if len(previous) != len(row):
        return row
    products = (previous * row).reshape(-1, _QUATERNION_SIZE).sum(axis=1)
    return row * np.where(products < 0, -1, 1).repeat(_QUATERNION_SIZE)


def _follow(plans: list[Plan], points_by_plan: dict[int, _Points | None], times: np.ndarray) -> np.ndarray:
    """Return one column's command at `times`. A plan without points stops the motion where it is."""
    numbers = sorted(points_by_plan)
    takeovers = np.array([plans[number].takeover for number in numbers])
    # A plan ends when any later one takes over, so a plan for the future may never begin.
    ends = np.minimum.accumulate(np.append(takeovers[1:], np.inf)[::-1])[::-1]
    column = np.empty(len(times))
    command = None  # where the plans so far have led
    for number, takeover, end in zip(numbers, takeovers, ends, strict=True):
        points = points_by_plan[number]
        first_row, end_row = np.searchsorted(times, [takeover, end])
        if points is None:
            if command is not None:
                column[first_row:end_row] = command
            continue
        if end < takeover and command is not None:
            continue
        point_times, values = points
        if command is None:
            first_row = 0  # nothing earlier is known, so the first point stands for the time before it
        elif len(values) > 1 and point_times[0] > takeover:  # a single point is a target, and counts at once
            point_times = np.append(takeover, point_times)
            values = np.append(command, values)
        followed = angles.interpolate(np.append(times[first_row:end_row], end), point_times, values)
        column[first_row:end_row] = followed[:-1]
        command = followed[-1]
    return column
