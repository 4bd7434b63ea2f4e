"""How a robot's states and actions become a model's, and how its actions get back."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from embodia.datasets import rotations
from embodia.embodiment import (
    Affine,
    Embodiment,
    Part,
    Parts,
    RotationForm,
    columns,
    gripper_conversion,
    width,
)
from embodia.schema import Schema


def poses(parts: Parts) -> list[tuple[slice, slice, RotationForm]]:
    """Each absolute position that a rotation follows: the columns of both, and the rotation's form."""
    return [
        (position, rotation, second.rotation)
        for (first, position), (second, rotation) in pairwise(columns(parts))
        if (first.meaning, first.size, second.meaning) == ("position", 3, "rotation") and second.rotation
    ]


@dataclass(frozen=True)
class Recoding:
    """Rows of a robot's parts as a model sees them, before normalisation."""

    source: Parts
    rot6d: bool

    @cached_property
    def target(self) -> Parts:
        return tuple(map(self._seen, self.source))

    def _seen(self, part: Part) -> Part:
        if part.rotation and self.rot6d:
            return part.model_copy(update={"rotation": "rot6d", "size": 6})
        if part.open is not None and part.unit != "m":  # Cosmos3 knows grippers as 1 open, or as a width
            return part.model_copy(update={"open": 1.0, "closed": 0.0})
        return part

    @cached_property
    def _grippers(self) -> Affine:
        return gripper_conversion(self.source, self.target)

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        return (
            _rotations_as(self._grippers(rows), self.source, self.target)
            if self.rot6d
            else self._grippers(rows)
        )

    def inverse(self, rows: np.ndarray) -> np.ndarray:
        return self._grippers.inverse(_rotations_as(rows, self.target, self.source))


def _rotations_as(rows: np.ndarray, source: Parts, target: Parts) -> np.ndarray:
    pieces = [rows[:, :0]]
    for (old, where), new in zip(columns(source), target, strict=True):
        if old.rotation and new.rotation and old.rotation != new.rotation:
            pieces.append(rotations.store(rotations.load(rows[:, where], old.rotation), new.rotation))
        else:
            pieces.append(rows[:, where])
    return np.concatenate(pieces, axis=1, dtype=np.float32)


def reframe(
    rows: np.ndarray, parts: Parts, state: np.ndarray, state_parts: Parts, *, back: bool
) -> np.ndarray:
    """Each hand's poses in the frame that the hand has in `state`, or `back` from there."""
    rows = rows.copy()
    for (position, rotation, form), (at, turn, its_form) in zip(
        poses(parts), poses(state_parts), strict=True
    ):
        origin, frame = state[at], rotations.load(state[None, turn], its_form)[0]
        if back:
            rows[:, position] = frame.apply(rows[:, position]) + origin
        else:
            rows[:, position] = frame.inv().apply(rows[:, position] - origin)
        turned = (frame if back else frame.inv()) * rotations.load(rows[:, rotation], form)
        rows[:, rotation] = rotations.store(turned, form)
    return rows


class Range(Schema):
    """The values that become -1 and 1."""

    low: tuple[float, ...]
    high: tuple[float, ...]
    ALWAYS_STORED = ()

    @staticmethod
    def of(rows: np.ndarray) -> "Range":
        """The 1% and 99% quantiles. A column that hardly ever moves gets its extremes, or is only centred."""
        low, high = np.quantile(rows, [0.01, 0.99], axis=0) if rows.size else np.zeros((2, 0))
        for wider in ((rows.min(axis=0), rows.max(axis=0)), (low - 1, high + 1)):
            low, high = np.where(high - low < 1e-6, wider, (low, high))
        return Range(low=low.tolist(), high=high.tolist())

    def affine(self) -> Affine:
        scale = 2 / (np.array(self.high) - np.array(self.low))
        return Affine(scale, -1 - scale * np.array(self.low))


class ActionSpace:
    """The one transform that training and inference share."""

    def __init__(
        self,
        embodiment: Embodiment,
        *,
        rot6d: bool,
        relative: bool,
        action_range: Range | None = None,
        state_range: Range | None = None,
    ) -> None:
        self._robot, self._relative = embodiment, relative
        self._action, self._state = Recoding(embodiment.action, rot6d), Recoding(embodiment.state, rot6d)
        self.action_parts, self.state_parts = self._action.target, self._state.target
        self.scale_actions = _normalisation(action_range, self.action_parts)
        self.scale_state = _normalisation(state_range, self.state_parts)

    @cached_property
    def state_is_an_action(self) -> bool:
        """Whether a state can stand as the row before the first action, as DROID's joint positions do."""
        action, state = (
            [(p.meaning, p.size, p.unit) for p in ps] for ps in (self.action_parts, self.state_parts)
        )
        return action == state

    def actions(self, rows: np.ndarray, state: np.ndarray) -> np.ndarray:
        """Before normalisation."""
        if self._relative:
            rows = reframe(rows, self._robot.action, state, self._robot.state, back=False)
        return self._action(rows)

    def states(self, rows: np.ndarray, state: np.ndarray) -> np.ndarray:
        """Before normalisation."""
        if self._relative:
            rows = reframe(rows, self._robot.state, state, self._robot.state, back=False)
        return self._state(rows)

    def commands(self, predicted: np.ndarray, state: np.ndarray) -> np.ndarray:
        """The inverse of `actions` and of their normalisation."""
        rows = self._action.inverse(self.scale_actions.inverse(predicted))
        return (
            reframe(rows, self._robot.action, state, self._robot.state, back=True) if self._relative else rows
        )


def _normalisation(span: Range | None, parts: Parts) -> Affine:
    return span.affine() if span else Affine(np.ones(width(parts)), np.zeros(width(parts)))
