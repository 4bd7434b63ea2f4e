"""This module measures the ranges that normalise a robot's actions and states."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from embodia.datasets.episode import ACTION, STATE
from embodia.datasets.windows import Span, Window, Windows
from embodia.embodiment import columns
from embodia.policies.actions import ActionSpace, Range, poses

_WINDOWS_SAMPLED = 4096  # of each data set
_UNUSED_STATE = np.zeros(0)  # only relative poses depend on the present state


def measure(space: ActionSpace, data: Sequence[Windows], relative: bool) -> tuple[Range, Range]:
    """Return the range of the data's actions and that of its states, as the model sees them."""
    if relative:
        # The values depend on the window, so they come from an even sample, which may miss a rare move.
        sample = [window for source in data for window in source.spread(_WINDOWS_SAMPLED)]
        eventful = [window for source in data for window in _eventful_windows(source)]
        blocks = partial(_rows_of_windows, space, sample)
    else:
        eventful = []
        blocks = partial(_all_rows, space, data)

    def range_of(key: str, *others: np.ndarray) -> Range:
        others += tuple(_rows_of_windows(space, eventful, key))
        return Range.of(blocks(key), key, _names(space, data[0], key, relative), others)

    if space.state_is_an_action:
        state_extremes = [np.array([block.min(axis=0), block.max(axis=0)]) for block in blocks(STATE)]
        action_range = range_of(ACTION, *state_extremes)
        return action_range, action_range
    return range_of(ACTION), range_of(STATE)


def _all_rows(space: ActionSpace, data: Sequence[Windows], key: str) -> Iterator[np.ndarray]:
    convert = space.actions if key == ACTION else space.states
    return (convert(block, _UNUSED_STATE) for source in data for block in source.dataset.kept_blocks(key))


def _rows_of_windows(space: ActionSpace, windows: Sequence[Window], key: str) -> Iterator[np.ndarray]:
    for window in windows:
        state = window.states[-1]
        yield space.actions(window.actions, state) if key == ACTION else space.states(window.states, state)


def _eventful_windows(source: Windows) -> list[Window]:
    """Return the windows around each column's least value, its greatest, and its largest step."""
    dataset = source.dataset
    places: dict[int, tuple[int, int]] = {}  # for each score, the episode and the frame of its peak
    highest = np.array(-np.inf)
    for episode in dataset.kept[dataset.lengths[dataset.kept] > 0].tolist():
        rows = np.hstack([dataset.episode_rows(key, episode) for key in (ACTION, STATE)])
        scores = np.hstack([-rows, rows, np.abs(np.diff(rows, axis=0, prepend=rows[:1]))])
        peaks = scores.max(axis=0)
        for score in np.flatnonzero(peaks > highest).tolist():
            places[score] = (episode, int(scores[:, score].argmax()))
        highest = np.maximum(highest, peaks)
    return [
        Window(Span(dataset, episode, frame, frame), frame, source.shape)
        for episode, peak in places.values()
        for frame in (max(peak - 1, 0), peak)
    ]


def _names(space: ActionSpace, source: Windows, key: str, relative: bool) -> list[str | None]:
    """Name the columns as the model sees them, but not a state's pose that is relative to itself."""
    robot = source.dataset.embodiment
    parts, recoded = (robot.action, space.action_parts) if key == ACTION else (robot.state, space.state_parts)
    stored = source.dataset.column_names(key)
    names: list[str | None] = []
    for (part, where), new in zip(columns(parts), recoded, strict=True):
        numbered = [f"{part.name}_{number}" for number in range(new.size)]
        names += stored[where] if new.rotation == part.rotation else numbered
    if relative and key == STATE:
        for pose in poses(recoded):
            for column in range(pose.position.start, pose.rotation.stop):
                names[column] = None
    return names
