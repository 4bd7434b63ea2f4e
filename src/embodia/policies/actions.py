"""This module converts a robot's states and actions to the form that a model sees, and back again.

States and actions come as rows: arrays [steps, width], whose columns follow the embodiment's parts.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from embodia.datasets import rotations
from embodia.datasets.normalisation import Guard, jitters
from embodia.embodiment import Affine, Embodiment, Part, Parts, columns, width
from embodia.platform.storage.columns import by_column
from embodia.policies.conversion import VectorConversion
from embodia.schema import Schema

_MEASURES = ("min", "max", "q01", "q99", "jitters")


class PoseColumns(NamedTuple):
    """These columns of a row hold one end effector's absolute pose."""

    position: slice
    rotation: slice
    part: Part  # of the rotation


def poses(parts: Parts) -> list[PoseColumns]:
    """Return the columns of each pose, which is an absolute position that a rotation follows."""
    return [
        PoseColumns(position, rotation, second)
        for (first, position), (second, rotation) in pairwise(columns(parts))
        if (first.meaning, first.size, second.meaning) == ("position", 3, "rotation")
    ]


@dataclass(frozen=True)
class Recoding:
    """A recoding gives rows the gripper and rotation conventions of a model, before any normalisation.

    If `rot6d` is set, rotations become the 6D representation: the first two columns of their matrix.
    """

    source: Parts
    rot6d: bool

    @cached_property
    def target(self) -> Parts:
        """The parts as the model sees them."""
        return tuple(map(self._recode_part, self.source))

    def _recode_part(self, part: Part) -> Part:
        if part.rotation and self.rot6d:
            return part.model_copy(update={"rotation": "rot6d", "size": 6})
        if part.open is not None and part.unit != "m":  # Cosmos3 knows grippers as 1 open, or as a width
            return part.model_copy(update={"open": 1.0, "closed": 0.0})
        return part

    @cached_property
    def _conversion(self) -> VectorConversion:
        return VectorConversion(self.source, self.target)

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        """Convert rows of the source's parts to rows of the target's."""
        return self._conversion(rows)

    def inverse(self, rows: np.ndarray) -> np.ndarray:
        """Convert rows of the target's parts back to rows of the source's."""
        return self._conversion.inverse(rows)


def reframe(
    rows: np.ndarray, parts: Parts, state: np.ndarray, state_parts: Parts, *, back: bool
) -> np.ndarray:
    """Express each end effector's poses relative to its pose in `state`, or with `back`, undo that."""
    rows = rows.copy()
    for pose, reference in zip(poses(parts), poses(state_parts), strict=True):
        origin = state[reference.position]
        frame = rotations.load_part(state[None, reference.rotation], reference.part)[0]
        orientations = rotations.load_part(rows[:, pose.rotation], pose.part)
        if back:
            rows[:, pose.position] = frame.apply(rows[:, pose.position]) + origin
            orientations = frame * orientations
        else:
            rows[:, pose.position] = frame.inv().apply(rows[:, pose.position] - origin)
            orientations = frame.inv() * orientations
        rows[:, pose.rotation] = rotations.store_part(orientations, pose.part)
    return rows


class Range(Schema):
    """A range holds, for each column, the values that normalisation maps to -1 and 1."""

    low: tuple[float, ...]
    high: tuple[float, ...]
    ALWAYS_STORED = ()

    @staticmethod
    def of(
        rows: Iterable[np.ndarray],
        vector: str = "",
        names: Sequence[str | None] = (),
        others: Sequence[np.ndarray] = (),
    ) -> "Range":
        """Return the range between each column's 1% and 99% quantile, as far as `Guard` leaves it so.

        The rows come singly or in blocks. The blocks in `others` are normalised with the range too, but are
        not measured. A warning calls the columns by their `names`, and the whole by `vector`.
        """
        summaries = []
        for column in by_column(map(np.atleast_2d, rows)):
            is_jittery = jitters(column)  # before the quantiles reorder it
            quantiles = np.quantile(column, [0.01, 0.99], overwrite_input=True)
            summaries.append([column.min(), column.max(), *quantiles, is_jittery])
        values = np.array(summaries, float).reshape(-1, len(_MEASURES)).T
        measured = dict(zip(_MEASURES, values, strict=True))
        guard = Guard(measured, np.concatenate(others) if others else None)
        low, high = guard.range(measured["q01"], measured["q99"])
        guard.warn(vector, names)
        return Range(low=low.tolist(), high=high.tolist())

    def affine(self) -> Affine:
        """Return the map that takes `low` to -1 and `high` to 1."""
        scale = 2 / (np.array(self.high) - np.array(self.low))
        return Affine(scale, -1 - scale * np.array(self.low))


class ActionSpace:
    """An action space converts one robot's states and actions, alike in training and in inference.

    The way to the model has three steps: poses become relative to the present state (if `relative` is set),
    grippers and rotations are recoded, and `scale_actions` or `scale_state` normalises the result.
    """

    def __init__(
        self,
        embodiment: Embodiment,
        *,
        rot6d: bool,
        relative: bool,
        action_range: Range | None = None,
        state_range: Range | None = None,
    ) -> None:
        self._embodiment = embodiment
        self._relative = relative
        self._recode_actions = Recoding(embodiment.action, rot6d)
        self._recode_states = Recoding(embodiment.state, rot6d)
        self.action_parts = self._recode_actions.target
        self.state_parts = self._recode_states.target
        self.scale_actions = _normalisation(action_range, self.action_parts)
        self.scale_state = _normalisation(state_range, self.state_parts)

    @cached_property
    def state_is_an_action(self) -> bool:
        """Whether a state can stand as the row before the first action, as DROID's joint positions do."""
        return _signature(self.action_parts) == _signature(self.state_parts)

    def actions(self, rows: np.ndarray, state: np.ndarray) -> np.ndarray:
        """Convert the robot's actions to the model's, before normalisation. `state` is the present one."""
        if self._relative:
            rows = reframe(rows, self._embodiment.action, state, self._embodiment.state, back=False)
        return self._recode_actions(rows)

    def states(self, rows: np.ndarray, state: np.ndarray) -> np.ndarray:
        """Convert the robot's states to the model's, before normalisation. `state` is the present one."""
        if self._relative:
            rows = reframe(rows, self._embodiment.state, state, self._embodiment.state, back=False)
        return self._recode_states(rows)

    def commands(self, predicted: np.ndarray, state: np.ndarray) -> np.ndarray:
        """Convert the model's normalised actions to the robot's, undoing `scale_actions` and `actions`."""
        rows = self._recode_actions.inverse(self.scale_actions.inverse(predicted))
        if self._relative:
            rows = reframe(rows, self._embodiment.action, state, self._embodiment.state, back=True)
        return rows


def _signature(parts: Parts) -> list[tuple[object, ...]]:
    """Return what the parts measure, whatever their names."""
    return [(part.meaning, part.size, part.unit) for part in parts]


def _normalisation(value_range: Range | None, parts: Parts) -> Affine:
    """Return the range's map, or the identity if there is no range."""
    if value_range:
        return value_range.affine()
    return Affine(np.ones(width(parts)), np.zeros(width(parts)))
