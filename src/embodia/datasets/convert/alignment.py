"""This module puts streams that each have times of their own on one clock.

All times are in seconds. `times` are those of a stream's samples, and `frame_times` those of the episode.
"""

from collections.abc import Mapping
from functools import partial

import numpy as np

from embodia.datasets import angles, limits
from embodia.datasets.card import CardPart
from embodia.datasets.episode import BadEpisode
from embodia.datasets.timestamps import nearest

LARGEST_SKEW = 0.5  # seconds. Beyond it, a value would be made up and not interpolated

_ROUNDING = 1e-6  # seconds
_RATE_TOLERANCE = 0.02  # a camera runs at the wanted rate if its own differs by less than this fraction
_JITTER_TOLERANCE = 0.5  # and if no gap between its pictures is off by this many frames


def timeline(cameras: Mapping[str, np.ndarray], numbers: Mapping[str, np.ndarray], fps: float) -> np.ndarray:
    """Return the time of each frame over the span that all streams cover, given the times of each stream.

    If the first camera runs evenly at `fps`, these are its own times. Otherwise they are spaced at `fps`.
    """
    streams = {**cameras, **numbers}
    margins = dict.fromkeys(numbers, _ROUNDING)
    for name, times in cameras.items():
        # A picture, unlike a number, also stands for the time around it.
        margins[name] = min(1 / fps, np.ptp(times) / len(times)) / 2 + _ROUNDING
    starts = {name: times.min() - margins[name] for name, times in streams.items()}
    ends = {name: times.max() + margins[name] for name, times in streams.items()}
    last_to_start = max(starts, key=lambda name: starts[name])
    first_to_end = min(ends, key=lambda name: ends[name])
    start = starts[last_to_start]
    end = ends[first_to_end]
    longest = max(np.ptp(times) for times in streams.values())
    if end - start < longest / 2:
        raise BadEpisode(
            f"its streams disagree in length: they share {max(end - start, 0):.2f} s of {longest:.2f} s. "
            f"'{last_to_start}' starts last, and '{first_to_end}' ends first."
        )

    camera_times = next(iter(cameras.values()), np.empty(0))
    camera_times = camera_times[(camera_times >= start) & (camera_times <= end)]
    if _runs_evenly(camera_times, fps):
        return camera_times  # every picture is kept, and the numbers are those of its very moment
    first_time = camera_times[0] if len(camera_times) else start + margins[last_to_start]
    frames = int((end - first_time) * fps) + 1
    if frames > limits.MOST_FRAMES:
        raise BadEpisode(
            f"its {end - first_time:.4g} s at {fps:g} fps make {frames:,} steps, over the limit of "
            f"{limits.MOST_FRAMES:,}. Lower the fps, check the unit of its times, or split it."
        )
    return first_time + np.arange(frames) / fps


def _runs_evenly(times: np.ndarray, fps: float) -> bool:
    gaps = np.diff(times) * fps  # in frames
    if not len(gaps):
        return False
    return bool(abs(gaps.mean() - 1) < _RATE_TOLERANCE and np.abs(gaps - 1).max() < _JITTER_TOLERANCE)


def skew(name: str, times: np.ndarray, frame_times: np.ndarray) -> float:
    """Return the farthest that a frame lies from a stream's nearest sample. Refuse too large a distance."""
    distances = np.abs(times[nearest(times, frame_times)] - frame_times)
    if distances.max() > LARGEST_SKEW:
        raise BadEpisode(
            f"'{name}' has no sample within {distances.max():.2f} s of frame {distances.argmax()}. "
            "If it is sent only when it changes, give its part `hold: true` in the card."
        )
    return float(distances.max())


def resample(part: CardPart, times: np.ndarray, values: np.ndarray, frame_times: np.ndarray) -> np.ndarray:
    """Return a part's `values`, [samples, size], at each frame's time, as float64 [frames, size].

    A part that holds takes its latest sample, and a rotation is interpolated by slerp. All else is
    interpolated linearly, and an angle that wraps goes the short way round.
    """
    if part.hold:
        order = np.argsort(times, kind="stable")  # of two commands with one timestamp, the later one holds
        latest = np.searchsorted(times[order], frame_times + _ROUNDING) - 1
        return values[order[np.maximum(latest, 0)]].astype(np.float64)
    times, rows = np.unique(times, return_index=True)  # timestamps repeat, and arrive out of order
    values = values[rows].astype(np.float64)
    if part.meaning == "rotation" and len(times) > 1:
        return _slerp(part, times, values, np.clip(frame_times, times[0], times[-1]))
    interpolate = (
        partial(angles.interpolate, turn=angles.full_turn(part.unit)) if _may_wrap(part) else np.interp
    )
    return np.stack([interpolate(frame_times, times, column) for column in values.T], axis=1)


def _may_wrap(part: CardPart) -> bool:
    """Tell whether a part may hold absolute angles. A delta or a speed is free to leap."""
    if part.unit == "unknown":
        return part.meaning in ("joint_position", "other")
    is_absolute = part.meaning in ("joint_position", "position", "other")
    return is_absolute and angles.full_turn(part.unit) is not None


def _slerp(part: CardPart, times: np.ndarray, values: np.ndarray, frame_times: np.ndarray) -> np.ndarray:
    """Interpolate rotations the short way round, and return them in the part's own form, unit and range."""
    from scipy.spatial.transform import Slerp

    from embodia.datasets import rotations

    assert part.rotation
    is_quaternion = part.rotation.startswith("quat")
    if is_quaternion and not values.any(axis=1).all():
        raise BadEpisode(f"'{part.source}' has a quaternion of all zeros, which is no rotation.")
    in_degrees = part.size == 3 and angles.full_turn(part.unit) == angles.DEGREES_PER_TURN
    if in_degrees:
        values = np.radians(values)
    interpolate = Slerp(times, rotations.load(values, part.rotation))
    resampled = rotations.store(interpolate(frame_times), part.rotation)
    nearest_samples = values[nearest(times, frame_times)]
    if is_quaternion:
        # q and -q are one rotation. Start with the sign of the first frame's sample, and never jump to -q.
        previous = np.vstack([nearest_samples[0], resampled[:-1]])
        changes_sign = (resampled * previous).sum(axis=1) < 0
        resampled[np.logical_xor.accumulate(changes_sign)] *= -1
    elif part.rotation == "axis_angle":
        resampled = rotations.closest_axis_angle(resampled, nearest_samples)
    elif part.rotation == "euler_xyz":
        resampled = rotations.closest_euler(resampled, nearest_samples)
        for column, recorded in zip(resampled.T, values.T, strict=True):
            column[:] = angles.into_range(column, recorded, angles.RADIANS_PER_TURN)
    return np.degrees(resampled) if in_degrees else resampled
