"""Signs that an episode is poor training data. They are recorded, and a recipe chooses what to leave out."""

import hashlib
from collections.abc import Iterator, Mapping
from itertools import groupby, pairwise

import numpy as np

from embodia.datasets.episode import ACTION, STATE, Episode
from embodia.embodiment import Part, columns

FINDINGS = ("frozen_camera", "black_camera", "idle", "jump", "duplicate", "empty_task")

_STRETCH = 2  # seconds that a robot or a picture must stand still for it to count
_BLACK = 16  # of 255, in the brightest cell of a thumbnail
_CODEC_NOISE = 3
_SENSOR_NOISE = 1e-3


def find(episode: Episode, thumbnails: Mapping[str, Mapping[int, np.ndarray]], fps: float) -> dict[str, str]:
    """Each finding with where it was made, given some frames of each camera by step. Not `duplicate`."""
    motion = _motion(episode)
    found = [*_idle(motion, fps), *_jumps(episode)]
    for name, sample in thumbnails.items():
        found += _camera(name, dict(sorted(sample.items())), motion, fps)
    if not episode.task:
        found.append(("empty_task", "no instruction"))
    names = [name for name in FINDINGS if name in dict(found)]
    return {name: "; ".join(where for kind, where in found if kind == name) for name in names}


def digest(episode: Episode) -> str:
    """Equal for duplicates. Pictures are left out, as they differ after every encoding."""
    vectors = (episode.columns[key].astype(np.float32) for key in (ACTION, STATE) if key in episode.columns)
    return hashlib.sha256(b"".join(vector.tobytes() for vector in vectors)).hexdigest()[:32]


def _parts(episode: Episode, key: str) -> list[tuple[Part, np.ndarray]]:
    if episode.embodiment is None or key not in episode.columns:
        return []
    parts = episode.embodiment.action if key == ACTION else episode.embodiment.state
    return [(part, episode.columns[key][:, where].astype(np.float64)) for part, where in columns(parts)]


def _motion(episode: Episode) -> np.ndarray:
    """Columns that stay level while the robot rests, each part as a share of its widest travel."""
    paths = [values for _, values in _parts(episode, STATE)]
    for part, values in _parts(episode, ACTION):
        if not part.meaning.endswith(("_delta", "_velocity")):
            paths.append(values)
        elif STATE not in episode.columns:
            paths.append(values.cumsum(axis=0))
    paths = paths or [episode.columns[key] for key in (ACTION, STATE) if key in episode.columns]
    return np.hstack([path / max(np.ptp(path, axis=0).max(), 100 * _SENSOR_NOISE) for path in paths])


def _idle(motion: np.ndarray, fps: float) -> Iterator[tuple[str, str]]:
    window = min(max(round(_STRETCH * fps), 2), len(motion))
    for start in range(0, len(motion) - window + 1, max(window // 8, 1)):
        if window > 1 and np.ptp(motion[start : start + window], axis=0).max() < 0.01:
            yield "idle", f"from {start / fps:.1f} s"
            return


def _jumps(episode: Episode) -> Iterator[tuple[str, str]]:
    for key in (STATE, ACTION):
        for part, values in _parts(episode, key):
            # A command of unknown meaning may be a velocity, which is free to leap.
            smooth = part.meaning in ("joint_position", "position", "rotation")
            if len(values) < 10 or not (smooth or (part.meaning == "other" and key == STATE)):
                continue
            steps, large = _steps(part, values)
            if steps.max() > max(large, 10 * np.quantile(steps, 0.9, method="lower")):
                yield "jump", f"{key} ({part.name}) at frame {steps.argmax() + 1}"


def _steps(part: Part, values: np.ndarray) -> tuple[np.ndarray, float]:
    """How far a part moves in each frame, and how far is too far."""
    if part.rotation:
        from embodia.datasets import rotations

        try:
            turns = rotations.load(values, part.rotation)
        except ValueError:  # rows that are no rotation, such as the zeros of a lost tracker
            return np.abs(np.diff(values, axis=0)).max(axis=1), 0.5
        return (turns[:-1].inv() * turns[1:]).magnitude(), 0.5
    if part.meaning == "other":  # it may hold a switch, or an angle that wraps round
        values = np.unwrap(values, discont=6, axis=0) * [len(np.unique(column)) > 2 for column in values.T]
    travel = np.ptp(values, axis=0).max()
    return np.abs(np.diff(values, axis=0)).max(axis=1), max(travel / 4, 10 * _SENSOR_NOISE)


def _camera(
    name: str, sample: Mapping[int, np.ndarray], motion: np.ndarray, fps: float
) -> Iterator[tuple[str, str]]:
    black = [step for step, thumbnail in sample.items() if thumbnail.max() < _BLACK]
    if black and len(black) >= len(sample) / 4:
        yield "black_camera", f"{name} from {black[0] / fps:.1f} s"
        return

    def same(pair: tuple[int, int]) -> bool:
        return bool(np.abs(sample[pair[0]].astype(int) - sample[pair[1]]).max() <= _CODEC_NOISE)

    for still, pairs in groupby(pairwise(sample), same):
        steps = [step for pair in pairs for step in pair]
        first, last = steps[0], steps[-1]
        long = last - first >= min(_STRETCH * fps, max(sample) / 2)
        if still and long and np.ptp(motion[first : last + 1], axis=0).max() > 0.1:
            yield "frozen_camera", f"{name} from {first / fps:.1f} s"
            return
