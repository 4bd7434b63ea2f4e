"""This module looks for findings, which are signs that an episode is poor training data.

A finding is only recorded. A recipe's `data.without` chooses which ones keep an episode from training.
"""

import hashlib
from collections.abc import Iterator, Mapping
from itertools import groupby, pairwise

import numpy as np

from embodia.datasets.episode import ACTION, STATE, Episode
from embodia.embodiment import Part, columns

FINDINGS = ("frozen_camera", "black_camera", "idle", "jump", "duplicate", "empty_task")

type _Finding = tuple[str, str]  # one of FINDINGS, and where in the episode it was made

_STILL_SECONDS = 2  # a robot or a picture must stand still for this long for it to count
_SENSOR_NOISE = 1e-3  # in a part's own unit

# A part's travel is the range of values that its widest-ranging column covers in the episode.
_RESTING = 0.01  # the robot rests while no part moves by this fraction of its travel
_MOVING = 0.1  # the robot clearly moves if some part covers more than this fraction of its travel
_IDLE_CHECKS_PER_WINDOW = 8

_FEWEST_FRAMES_FOR_JUMP = 10
_JUMP_FACTOR = 10  # a jump is more than this many times a usual step
_USUAL_STEP_QUANTILE = 0.9
_JUMP_TRAVEL = 0.25  # a jump also covers more than this fraction of the part's travel
_JUMP_RADIANS = 0.5  # or, for a rotation, more than this angle
_WRAP_RADIANS = 6  # a step of nearly a full turn is an angle that wraps round

_BLACK = 16  # a thumbnail is black if its brightest cell is below this, out of 255
_BLACK_FRACTION = 0.25  # a camera is black if this many of its thumbnails are
_CODEC_NOISE = 3  # out of 255


def find(episode: Episode, thumbnails: Mapping[str, Mapping[int, np.ndarray]], fps: float) -> dict[str, str]:
    """Return an episode's findings in the order of `FINDINGS`, each with a text that says where it was made.

    `thumbnails` holds a few frames of each camera, by step. `duplicate` is never among the findings, as it
    takes several episodes: compare their `digest` for that.
    """
    motion = _motion(episode)
    findings = [*_idle(motion, fps), *_jumps(episode)]
    for camera, by_step in thumbnails.items():
        findings += _camera_faults(camera, dict(sorted(by_step.items())), motion, fps)
    if not episode.task:
        findings.append(("empty_task", "no instruction"))
    places: dict[str, list[str]] = {name: [] for name in FINDINGS}
    for name, place in findings:
        places[name].append(place)
    return {name: "; ".join(places[name]) for name in FINDINGS if places[name]}


def digest(episode: Episode) -> str:
    """Hash the actions and states, to find duplicates. Pictures are left out, as encoding alters them."""
    vectors = (episode.columns[key].astype(np.float32) for key in (ACTION, STATE) if key in episode.columns)
    return hashlib.sha256(b"".join(vector.tobytes() for vector in vectors)).hexdigest()[:32]


def _parts(episode: Episode, key: str) -> list[tuple[Part, np.ndarray]]:
    """Return each part of the action or the state with its values, float64 [frames, size]."""
    if episode.embodiment is None or key not in episode.columns:
        return []
    parts = episode.embodiment.action if key == ACTION else episode.embodiment.state
    return [(part, episode.columns[key][:, where].astype(np.float64)) for part, where in columns(parts)]


def _travel(values: np.ndarray) -> float:
    """Return the range of the column of `values`, [frames, size], that ranges most widely."""
    return np.ptp(values, axis=0).max()


def _motion(episode: Episode) -> np.ndarray:
    """Return [frames, columns] that stay level while the robot rests, each part in units of its travel."""
    paths = [values for _, values in _parts(episode, STATE)]
    for part, values in _parts(episode, ACTION):
        if not part.meaning.endswith(("_delta", "_velocity")):
            paths.append(values)
        elif STATE not in episode.columns:
            paths.append(values.cumsum(axis=0))
    if not paths:
        paths = [episode.columns[key] for key in (ACTION, STATE) if key in episode.columns]
    least_travel = 100 * _SENSOR_NOISE  # or the noise of a part that never moves would look like motion
    return np.hstack([path / max(_travel(path), least_travel) for path in paths])


def _idle(motion: np.ndarray, fps: float) -> Iterator[_Finding]:
    """Yield the first stretch in which the robot rests, if there is one."""
    window = min(max(round(_STILL_SECONDS * fps), 2), len(motion))
    if window < 2:
        return
    stride = max(window // _IDLE_CHECKS_PER_WINDOW, 1)
    for start in range(0, len(motion) - window + 1, stride):
        if _travel(motion[start : start + window]) < _RESTING:
            yield "idle", f"from {start / fps:.1f} s"
            return


def _jumps(episode: Episode) -> Iterator[_Finding]:
    """Yield the largest jump of each part that should move smoothly and does not."""
    for key in (STATE, ACTION):
        for part, values in _parts(episode, key):
            if len(values) < _FEWEST_FRAMES_FOR_JUMP or not _should_be_smooth(part, key):
                continue
            steps, too_far = _step_sizes(part, values)
            usual_step = np.quantile(steps, _USUAL_STEP_QUANTILE, method="lower")
            if steps.max() > max(too_far, _JUMP_FACTOR * usual_step):
                yield "jump", f"{key} ({part.name}) at frame {steps.argmax() + 1}"


def _should_be_smooth(part: Part, key: str) -> bool:
    if part.meaning == "other":
        return key == STATE  # a command of unknown meaning may be a velocity, which is free to leap
    return part.meaning in ("joint_position", "position", "rotation")


def _step_sizes(part: Part, values: np.ndarray) -> tuple[np.ndarray, float]:
    """Return how far a part moves from each frame to the next, [frames - 1], and how far is too far."""
    if part.rotation:
        from embodia.datasets import rotations

        try:
            orientations = rotations.load(values, part.rotation)
        except ValueError:  # some rows are no rotation, such as the zeros of a lost tracker
            return _largest_changes(values), _JUMP_RADIANS
        return (orientations[:-1].inv() * orientations[1:]).magnitude(), _JUMP_RADIANS
    if part.meaning == "other":  # it may hold a switch, or an angle that wraps round
        is_switch = [len(np.unique(column)) <= 2 for column in values.T]
        values = np.where(is_switch, 0.0, np.unwrap(values, discont=_WRAP_RADIANS, axis=0))
    return _largest_changes(values), max(_travel(values) * _JUMP_TRAVEL, 10 * _SENSOR_NOISE)


def _largest_changes(values: np.ndarray) -> np.ndarray:
    """Return the largest change of any column from each frame to the next."""
    return np.abs(np.diff(values, axis=0)).max(axis=1)


def _camera_faults(
    camera: str, thumbnails: Mapping[int, np.ndarray], motion: np.ndarray, fps: float
) -> Iterator[_Finding]:
    """Yield a finding if a camera is black, or else if it freezes. `thumbnails` is in the order of steps."""
    black_steps = [step for step, thumbnail in thumbnails.items() if thumbnail.max() < _BLACK]
    if black_steps and len(black_steps) >= len(thumbnails) * _BLACK_FRACTION:
        yield "black_camera", f"{camera} from {black_steps[0] / fps:.1f} s"
        return

    def look_the_same(steps: tuple[int, int]) -> bool:
        earlier, later = steps
        difference = thumbnails[earlier].astype(int) - thumbnails[later]
        return bool(np.abs(difference).max() <= _CODEC_NOISE)

    for is_still, run in groupby(pairwise(thumbnails), look_the_same):
        pairs = list(run)
        first = pairs[0][0]
        last = pairs[-1][1]
        is_long = last - first >= min(_STILL_SECONDS * fps, max(thumbnails) / 2)
        if is_still and is_long and _travel(motion[first : last + 1]) > _MOVING:
            yield "frozen_camera", f"{camera} from {first / fps:.1f} s"
            return
