"""Puts streams that each have times of their own on one clock."""

from collections.abc import Mapping

import numpy as np

from embodia.datasets import limits
from embodia.datasets.card import CardPart
from embodia.datasets.episode import BadEpisode

LARGEST_SKEW = 0.5  # seconds; beyond it a value would be made up, not interpolated
_ROUNDING = 1e-6


def timeline(cameras: Mapping[str, np.ndarray], numbers: Mapping[str, np.ndarray], fps: float) -> np.ndarray:
    """The time of each frame, over the span that all streams cover."""
    streams = {**cameras, **numbers}
    reach = dict.fromkeys(
        numbers, _ROUNDING
    )  # a picture, unlike a number, also stands for the time around it
    reach |= {
        name: min(1 / fps, np.ptp(times) / len(times)) / 2 + _ROUNDING for name, times in cameras.items()
    }
    late = max(streams, key=lambda name: streams[name].min() - reach[name])
    early = min(streams, key=lambda name: streams[name].max() + reach[name])
    start, end = streams[late].min() - reach[late], streams[early].max() + reach[early]
    longest = max(np.ptp(times) for times in streams.values())
    if end - start < longest / 2:
        raise BadEpisode(
            f"its streams disagree in length: they share {max(end - start, 0):.2f} s of {longest:.2f} s. "
            f"'{late}' starts last, and '{early}' ends first."
        )
    first = next(iter(cameras.values()), np.empty(0))
    first = first[(first >= start) & (first <= end)]
    steps = np.diff(first) * fps
    if len(steps) and abs(steps.mean() - 1) < 0.02 and np.abs(steps - 1).max() < 0.5:
        return first  # every picture is kept, and the numbers are those of its very moment
    start = first[0] if len(first) else start + reach[late]
    frames = int((end - start) * fps) + 1
    limits.check_length(frames)
    return start + np.arange(frames) / fps


def nearest(times: np.ndarray, ticks: np.ndarray) -> np.ndarray:
    """For each tick, the row that was recorded closest to it."""
    order = np.argsort(times, kind="stable")
    return order[np.searchsorted((times[order][1:] + times[order][:-1]) / 2, ticks)]


def skew(name: str, times: np.ndarray, ticks: np.ndarray) -> float:
    """The farthest that a tick lies from a sample."""
    distances = np.abs(times[nearest(times, ticks)] - ticks)
    if distances.max() > LARGEST_SKEW:
        raise BadEpisode(
            f"'{name}' has no sample within {distances.max():.2f} s of frame {distances.argmax()}. "
            "If it is sent only when it changes, give its part `hold: true` in the card."
        )
    return float(distances.max())


def resample(part: CardPart, times: np.ndarray, values: np.ndarray, ticks: np.ndarray) -> np.ndarray:
    times, rows = np.unique(times, return_index=True)  # stamps repeat, and arrive out of order
    values = values[rows].astype(np.float64)
    if part.hold or len(times) == 1:
        return values[np.maximum(np.searchsorted(times, ticks + _ROUNDING) - 1, 0)]
    if part.meaning == "rotation":
        return _slerp(part, times, values, np.clip(ticks, times[0], times[-1]))
    return np.stack([np.interp(ticks, times, column) for column in values.T], axis=1)


def _slerp(part: CardPart, times: np.ndarray, values: np.ndarray, ticks: np.ndarray) -> np.ndarray:
    from scipy.spatial.transform import Slerp

    from embodia.datasets import rotations

    assert part.rotation
    if part.rotation.startswith("quat") and not values.any(axis=1).all():
        raise BadEpisode(f"'{part.source}' has a quaternion of all zeros, which is no rotation.")
    found = rotations.store(Slerp(times, rotations.load(values, part.rotation))(ticks), part.rotation)
    if part.rotation.startswith("quat"):  # q and -q are one rotation: stay with the first sample's sign
        turned = (found * np.vstack([values[nearest(times, ticks[:1])], found[:-1]])).sum(axis=1) < 0
        found[turned.cumsum() % 2 == 1] *= -1
    return found
