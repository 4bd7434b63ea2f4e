"""This module tells when a robot moves, and when it rests."""

from collections.abc import Iterator

import numpy as np

from embodia.datasets.episode import ACTION, STATE, Episode
from embodia.datasets.findings.finding import Finding
from embodia.embodiment import Part, columns

STILL_SECONDS = 2  # a robot or a picture must stand still for this long for it to count
SENSOR_NOISE = 1e-3  # in a part's own unit

_JITTER_STEPS = 3  # jitter leads nowhere, so its whole range is within this many of its largest step
_JITTER_FRACTION = 0.02  # and within this fraction of the part's largest value, whatever the unit
_RESTING = 0.01  # the robot rests while no part moves by this fraction of its travel
_CHECKS_PER_WINDOW = 8
_SHORTEST_TRIM_SECONDS = 0.5  # any smooth start rests for a moment, which is not worth cutting
_TRIM_MARGIN_SECONDS = 0.1  # this much of a rest stays, as a movement starts too slowly to be noticed


def parts(episode: Episode, key: str) -> list[tuple[Part, np.ndarray]]:
    """Return each part of the action or the state with its values, float64 [frames, size].

    Without an embodiment, the whole vector is one part of unknown meaning.
    """
    if key not in episode.columns or not episode.columns[key].shape[1]:
        return []
    values = episode.columns[key].astype(np.float64)
    if episode.embodiment is None:
        return [(Part(name="all", size=values.shape[1], meaning="other"), values)]
    described = episode.embodiment.action if key == ACTION else episode.embodiment.state
    return [(part, values[:, where]) for part, where in columns(described)]


def travel(values: np.ndarray) -> float:
    """Return the range of the column of `values`, [frames, size], that ranges most widely."""
    return np.ptp(values, axis=0).max()


def still_columns(values: np.ndarray) -> np.ndarray:
    """Tell for each column of a part's values, [frames, size], whether it only shows a sensor's noise."""
    ranges = np.ptp(values, axis=0)
    largest_steps = np.abs(np.diff(values, axis=0)).max(axis=0, initial=0)
    widest_jitter = max(_JITTER_FRACTION * np.abs(values).max(), 10 * SENSOR_NOISE)
    is_jitter = (ranges <= _JITTER_STEPS * largest_steps) & (ranges < widest_jitter)
    return is_jitter | (ranges < SENSOR_NOISE)


def motion_of(episode: Episode) -> np.ndarray:
    """Return [frames, columns] that stay level while the robot rests, each part in units of its travel."""
    paths = [values for _, values in parts(episode, STATE)]
    has_state = bool(paths)
    for part, values in parts(episode, ACTION):
        if not part.meaning.endswith(("_delta", "_velocity")):
            paths.append(values)
        elif not has_state:
            paths.append(values.cumsum(axis=0))
    paths = [np.where(still_columns(path), 0, path) for path in paths]
    least_travel = 100 * SENSOR_NOISE  # or the drift of a part that never moves would look like motion
    return np.hstack([path / max(travel(path), least_travel) for path in paths])


def rests(motion: np.ndarray, fps: float) -> Iterator[Finding]:
    """Yield `idle` for each stretch in which the robot rests, and also `motionless` if it never moves."""
    length = len(motion)
    if length < 2:
        return
    if travel(motion) < _RESTING:
        yield Finding("idle", "the whole episode", range(length))
        yield Finding("motionless", f"the robot never moves in {length / fps:.1f} s", range(length))
        return
    for frames in _resting_stretches(motion, fps):
        seconds = f"{len(frames) / fps:.1f} s"
        if frames.start == 0:
            yield Finding("idle", f"a lead-in of {seconds}", frames)
        elif frames.stop == length:
            yield Finding("idle", f"the last {seconds}", frames)
        else:
            yield Finding("idle", f"a pause of {seconds} from {frames.start / fps:.1f} s", frames)


def active_frames(episode: Episode, fps: float) -> range:
    """Return the frames that stay when an episode's idle ends are trimmed. A motionless one has none."""
    motion = motion_of(episode)
    if travel(motion) < _RESTING:
        return range(0)

    def frames_to_cut(resting: int) -> int:
        margin = max(round(_TRIM_MARGIN_SECONDS * fps), 1)
        return max(resting - margin, 0) if resting >= _SHORTEST_TRIM_SECONDS * fps else 0

    start = frames_to_cut(_frames_at_rest(motion))
    stop = len(motion) - frames_to_cut(_frames_at_rest(motion[start:][::-1]))
    return range(start, stop)


def _frames_at_rest(motion: np.ndarray) -> int:
    """Count the frames from the first on, until the robot has moved."""
    covered = np.maximum.accumulate(motion) - np.minimum.accumulate(motion)
    return int((covered.max(axis=1) < _RESTING).sum())


def _resting_stretches(motion: np.ndarray, fps: float) -> list[range]:
    """List the stretches of at least `STILL_SECONDS` in which the robot rests."""
    window = max(round(STILL_SECONDS * fps), 2)
    stride = max(window // _CHECKS_PER_WINDOW, 1)
    stretches: list[range] = []
    for start in range(0, len(motion) - window + 1, stride):
        if travel(motion[start : start + window]) >= _RESTING:
            continue
        stop = start + _frames_at_rest(motion[start : start + window + stride])
        overlaps_the_last = stretches and start < stretches[-1].stop
        first = stretches.pop().start if overlaps_the_last else start
        stretches.append(range(first, stop))
    return stretches
