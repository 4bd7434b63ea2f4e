"""This module finds jumps, which are steps that no robot makes between two frames."""

import math
import re
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from embodia.datasets import angles
from embodia.datasets.episode import ACTION, STATE, Episode
from embodia.datasets.findings.finding import Finding
from embodia.datasets.findings.motion import SENSOR_NOISE, parts, still_columns, travel
from embodia.embodiment import Part, RotationForm

_FEWEST_FRAMES = 5
_FEWEST_COMMANDS = 10  # fewer do not show whether a command of unknown meaning is smooth
_STEPS_OF_A_SPIKE = 2  # one wrong value makes a step away and a step back
_USUAL_STEP_QUANTILE = 0.9
_FACTOR = 10  # a jump is more than this many times a usual step
_LONE_FACTOR = 5  # or a lone step of this many times the largest other
_TRAVEL = 0.25  # a jump also covers more than this fraction of the part's travel
_RADIANS = 0.5  # or, for a rotation, more than this angle
_COMMAND_TRAVEL = 1.5  # or, for what may be a velocity, this many times the travel of all other steps
_SHORT_EPISODE = 20  # so few frames may hold just the start of a movement, whose travel says little
_MAGNITUDE = 0.1  # there, a jump must also exceed this fraction of the part's values
_NEIGHBOUR = 0.25  # a step is part of a quick movement if the one beside it goes this much as far
_SMALLEST = 10 * SENSOR_NOISE
_FOLLOWING = 0.25  # a command is a position if the state usually stays within this fraction of its travel

_FULL_TURNS = (angles.RADIANS_PER_TURN, angles.DEGREES_PER_TURN)
_TURN_TOLERANCE = 0.1  # as a fraction of a turn, or of a rotation's norm
# A quaternion equals its negative, and so does an axis-angle vector of half a turn. These are their norms.
_NORMS_BY_SIZE = {4: 1, 3: math.pi}
_FREE_TO_LEAP = re.compile(r"vel|twist|acc|effort|force|torque|wrench|current|grip|reward|time|stamp", re.I)


def in_episode(episode: Episode) -> Iterator[Finding]:
    """Yield the largest jump of each part that should move smoothly and does not."""
    if len(episode) < _FEWEST_FRAMES:
        return
    for key in (STATE, ACTION):
        for part, values in parts(episode, key):
            if part.meaning == "other" and key == ACTION and not _follows_state(values, episode):
                if len(values) < _FEWEST_COMMANDS:
                    continue
                jumps = _column_jumps(values, _COMMAND_TRAVEL).max(axis=1)
            elif part.meaning in ("joint_position", "position", "rotation", "other"):
                jumps = _part_jumps(part, values)
            else:
                continue
            yield from _largest(jumps, f"{key} ({part.name})")


def in_stream(name: str, values: np.ndarray, labels: Sequence[str] = ()) -> Iterator[Finding]:
    """Yield the largest jump in a stream, [rows, width], that no card describes.

    Columns are judged one by one, as they may be in any units. Those named like a velocity are left out.
    """
    if len(values) < _FEWEST_FRAMES or _FREE_TO_LEAP.search(name):
        return
    values = np.where(np.isfinite(values).all(axis=0), values, 0).astype(np.float64)
    jumps = _column_jumps(values, _COMMAND_TRAVEL if "action" in name else _TRAVEL)
    jumps[:, [column for column, label in enumerate(labels) if _FREE_TO_LEAP.search(label)]] = 0
    if len(values) < _SHORT_EPISODE:
        jumps[-1] = 0  # a column may only begin to move there
    column = int(jumps.max(axis=0).argmax())
    yield from _largest(jumps[:, column], f"{name} ({labels[column] if labels else f'column {column}'})")


def _largest(jumps: np.ndarray, where: str) -> Iterator[Finding]:
    """Yield a finding for the largest of `jumps`, [frames - 1], in which a sound step is 0."""
    if jumps.any():
        frame = int(jumps.argmax()) + 1
        yield Finding("jump", f"{where} by {jumps.max():.3g} at frame {frame}", range(frame - 1, frame + 1))


def _follows_state(command: np.ndarray, episode: Episode) -> bool:
    """Tell whether a command stays near the state, which makes it a position and not a velocity."""
    state = episode.columns.get(STATE)
    if state is None or state.shape != command.shape:
        return False
    distances = np.median(np.abs(command - state), axis=0)
    return bool(np.median(distances) < _FOLLOWING * travel(state))


def _part_jumps(part: Part, values: np.ndarray) -> np.ndarray:
    """Return the size of each step of a part that is a jump, and 0 for the others, [frames - 1]."""
    is_short = len(values) < _SHORT_EPISODE
    if part.rotation:
        radian = (angles.full_turn(part.unit) or math.tau) / math.tau
        steps = _turns(values / radian, part.rotation) * radian
        sizes = np.linalg.norm(steps, axis=1)
        too_far = _RADIANS * radian
    else:
        steps = np.diff(values, axis=0) if part.meaning == "position" else _steps_the_short_way(values)
        steps[:, still_columns(values)] = 0
        if part.meaning == "other":
            steps[:, [len(np.unique(column)) <= 2 for column in values.T]] = 0  # these are switches
        sizes = np.abs(steps).max(axis=1)
        too_far = max(_TRAVEL * _ranges(steps).max(), _SMALLEST)
        if is_short:
            too_far = max(too_far, _MAGNITUDE * np.median(np.abs(values).max(axis=1)))
    leading_columns = np.abs(steps).argmax(axis=1)
    is_alone = _are_alone(steps)[np.arange(len(steps)), leading_columns]
    stands_out = is_alone & (sizes > _LONE_FACTOR * _largest_but_a_spike(sizes))
    if not is_short:
        stands_out |= sizes > _FACTOR * _usual(sizes)
    return np.where(stands_out & (sizes > too_far), sizes, 0)


def _column_jumps(values: np.ndarray, least_travel: float) -> np.ndarray:
    """Return the size of each step that is a jump in its own column, and 0 otherwise, [frames - 1, width].

    A jump covers `least_travel` times what the column's other steps do. A column that mostly holds its value
    has no jumps, as it may be a switch or a key.
    """
    steps = _steps_the_short_way(values)
    sizes = np.abs(steps)
    other_steps = _largest_but_a_spike(sizes)
    stands_out = _are_alone(steps) & (sizes > np.maximum(_FACTOR * _usual(sizes), _SMALLEST))
    is_far = sizes > least_travel * _ranges(np.where(stands_out & (sizes > other_steps), 0, steps))
    keeps_changing = np.median(sizes, axis=0) > 0
    return np.where(stands_out & is_far & keeps_changing & ~still_columns(values), sizes, 0)


def _are_alone(steps: np.ndarray) -> np.ndarray:
    """Tell for each of `steps`, [frames - 1, width], that no step beside it goes far the same way."""
    padded = np.pad(steps, [(1, 1), (0, 0)])
    along = np.maximum(padded[:-2] * np.sign(steps), padded[2:] * np.sign(steps))
    return along < _NEIGHBOUR * np.abs(steps)


def _largest_but_a_spike(sizes: np.ndarray) -> np.ndarray:
    """Return the largest step along the first axis, leaving out as many as one wrong value would spoil."""
    return np.sort(sizes, axis=0)[-1 - _STEPS_OF_A_SPIKE]


def _usual(sizes: np.ndarray) -> np.ndarray:
    """Return a large one of the steps along the first axis, which is no spike's even in a short episode."""
    quantile = np.quantile(sizes, _USUAL_STEP_QUANTILE, axis=0, method="lower")
    return np.minimum(quantile, _largest_but_a_spike(sizes))


def _ranges(steps: np.ndarray) -> np.ndarray:
    """Return the range that each column covers by taking `steps`, [frames - 1, width]."""
    path = steps.cumsum(axis=0)
    return path.max(axis=0, initial=0) - path.min(axis=0, initial=0)


def _turns(values: np.ndarray, form: RotationForm) -> np.ndarray:
    """Return the turn from each rotation to the next, as an axis-angle vector in radians."""
    from embodia.datasets import rotations

    try:
        orientations = rotations.load(values, form)
    except ValueError:  # some rows are no rotation, such as the zeros of a lost tracker
        return np.diff(values, axis=0)
    return (orientations[:-1].inv() * orientations[1:]).as_rotvec()


def _steps_the_short_way(values: np.ndarray) -> np.ndarray:
    """Return each column's steps, without those of an angle that wraps or a rotation that changes sign."""
    steps = np.diff(values, axis=0)
    sums = values[1:] + values[:-1]
    for size, norm in _NORMS_BY_SIZE.items():
        if size > values.shape[1]:
            continue
        has_norm = np.abs(_norms_of_runs(values[1:], size) - norm) < _TURN_TOLERANCE * norm
        is_negated = _norms_of_runs(sums, size) < _TURN_TOLERANCE * norm
        for step, first in np.argwhere(has_norm & is_negated):
            run = np.s_[step, first : first + size]
            steps[run] = np.where(np.abs(sums[run]) < np.abs(steps[run]), sums[run], steps[run])
    for turn in _FULL_TURNS:
        stays_within_turn = np.ptp(values, axis=0) < (1 + _TURN_TOLERANCE) * turn
        wraps = stays_within_turn & (np.abs(steps) > (1 - _TURN_TOLERANCE) * turn)
        steps -= wraps * np.sign(steps) * turn
    return steps


def _norms_of_runs(values: np.ndarray, size: int) -> np.ndarray:
    """Return the norm of each run of `size` neighbouring columns, [rows, width - size + 1]."""
    return np.sqrt(sliding_window_view(values**2, size, axis=1).sum(axis=2))
