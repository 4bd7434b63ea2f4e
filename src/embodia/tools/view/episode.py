"""This module describes one recorded episode for the page: its cameras, its plots and its findings."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from embodia.arithmetic import ceil_div
from embodia.datasets import corrections, findings
from embodia.datasets.dataset import Dataset
from embodia.datasets.editing import Editor
from embodia.datasets.edits import Ranges
from embodia.datasets.episode import ACTION, STATE, Episode
from embodia.datasets.findings import Finding
from embodia.datasets.video.sampling import PictureSample
from embodia.datasets.windows import Span
from embodia.embodiment import Part, columns

_MOST_POINTS = 6000  # in one line of a plot
_OF_PICTURES = {"black_camera", "frozen_camera"}


class _Column(NamedTuple):
    name: str
    part: Part
    values: np.ndarray  # [frames]


def describe(editor: Editor, row: dict[str, Any]) -> dict[str, Any]:
    """Return all that the page shows of the episode in a row of its table. Frames count as recorded."""
    recorded = editor.recorded
    number = row["episode"]
    episode = replace(editor.episode(number), task=row["task"])
    stride = ceil_div(len(episode), _MOST_POINTS)
    return {
        "length": len(episode),
        "fps": recorded.embodiment.fps,
        "source": editor.label(number, "source"),
        "cameras": [
            {"name": camera.name, "start": recorded.video(camera.name, number)[1]}
            for camera in recorded.embodiment.cameras
        ],
        "stride": stride,
        "plots": [_plot(action, state, stride) for action, state in _paired_columns(recorded, episode)],
        "marks": [_mark(finding) for finding in _findings(recorded, episode, row)],
        "corrections": _corrections(recorded, number),
    }


def _corrections(dataset: Dataset, episode: int) -> Ranges | None:
    """Return the stretches that a person drove, or None if the data set is no recording of a policy."""
    return corrections.driven_by_person(dataset)[episode] if corrections.column_of(dataset) else None


def _paired_columns(dataset: Dataset, episode: Episode) -> list[tuple[_Column | None, _Column | None]]:
    """Pair each column of the action with that of the state which it commands. Either may stand alone."""
    actions = _columns(dataset, episode, ACTION)
    states = _columns(dataset, episode, STATE)
    state_by_name = {state.name: state for state in states}
    if not any(action.name in state_by_name for action in actions):
        # The names tell nothing, so the nth column of a kind goes with the nth of that kind.
        candidates = [_counterpart(action, actions, states) for action in actions]
    else:
        candidates = [state_by_name.get(action.name) for action in actions]
    pairs: list[tuple[_Column | None, _Column | None]] = []
    for action, state in zip(actions, candidates, strict=True):
        pairs.append((action, state if state and _kind(state) == _kind(action) else None))
    paired = {id(state) for _, state in pairs}
    return pairs + [(None, state) for state in states if id(state) not in paired]


def _counterpart(action: _Column, actions: list[_Column], states: list[_Column]) -> _Column | None:
    similar_actions = [id(other) for other in actions if _kind(other) == _kind(action)]
    similar_states = [state for state in states if _kind(state) == _kind(action)]
    if len(similar_actions) != len(similar_states):
        return None
    return similar_states[similar_actions.index(id(action))]


def _kind(column: _Column) -> tuple[str, str, str | None]:
    """Return what two columns must share to be drawn on one axis."""
    return column.part.meaning, column.part.unit, column.part.rotation


def _columns(dataset: Dataset, episode: Episode, key: str) -> list[_Column]:
    names = dataset.column_names(key)
    parts = dataset.embodiment.action if key == ACTION else dataset.embodiment.state
    return [
        _Column(names[index], part, episode.columns[key][:, index])
        for part, where in columns(parts)
        for index in range(where.start, where.stop)
    ]


def _plot(action: _Column | None, state: _Column | None, stride: int) -> dict[str, Any]:
    named = action or state
    assert named
    lines = {"state": state, "action": action}
    return {
        "name": named.name,
        "unit": "" if named.part.unit == "unknown" else named.part.unit,
        "lines": {name: column.values[::stride].tolist() for name, column in lines.items() if column},
    }


def _findings(dataset: Dataset, episode: Episode, row: dict[str, Any]) -> list[Finding]:
    """Find where in the episode its findings lie. Pictures are decoded only for a camera's finding."""
    fps = dataset.embodiment.fps
    thumbnails = {}
    if _OF_PICTURES.intersection(row["findings"]):
        for camera in dataset.embodiment.cameras:
            sample = PictureSample(camera.name, len(episode), fps)
            for step in sorted(sample.steps):
                sample.add(step, Span(dataset, row["episode"], step, step).pictures(camera.name)[0])
            thumbnails[camera.name] = sample.thumbnails
    return findings.locate(episode, fps, thumbnails)


def _mark(finding: Finding) -> dict[str, Any]:
    frames = [finding.frames.start, finding.frames.stop] if finding.frames else None
    return {"name": finding.name, "detail": finding.detail, "frames": frames}
