"""This module converts exactly between a policy's embodiment and that of a robot or a data set that it fits.

It changes units, rotation forms, grippers' values and the orientation of pictures. `Embodiment.misfits`
decides beforehand whether that is enough.
"""

from dataclasses import replace

import numpy as np

from embodia.datasets import rotations
from embodia.embodiment import (
    Affine,
    Embodiment,
    Observation,
    Part,
    Parts,
    Situation,
    columns,
    flipped,
    gripper_conversion,
    unit_ratio,
    width,
)
from embodia.policies.profile import Columns, Profile


class VectorConversion:
    """A vector conversion takes states or actions, [..., width], from the `source` parts to the `target`.

    One rotation has several spellings, such as q and -q. Where the form changes, the result takes the
    spelling that lies nearest to the usual range of that side, if one is given, and otherwise SciPy's.
    """

    def __init__(
        self,
        source: Parts,
        target: Parts,
        *,
        usual_source: Columns | None = None,
        usual_target: Columns | None = None,
    ) -> None:
        self._source = source
        self._target = target
        self._usual_source = usual_source
        self._usual_target = usual_target
        self._scaling = _scaling(source, target)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Return the values as the target's, in float32. What is no rotation at all becomes NaN."""
        return _change_forms(self._scaling(values), self._source, self._target, self._usual_target)

    def inverse(self, values: np.ndarray) -> np.ndarray:
        """Return the target's values as the source's."""
        return self._scaling.inverse(_change_forms(values, self._target, self._source, self._usual_source))

    def describe(self, vector: str) -> list[str]:
        """Return a phrase for each part that changes. `vector` is "state" or "action"."""
        return [
            f"{vector} {old.name} from {old.convention} to {new.convention}"
            for (old, where), new in zip(columns(self._source), self._target, strict=True)
            if old.rotation != new.rotation
            or (self._scaling.scale[where] != 1).any()
            or self._scaling.offset[where].any()
        ]


class Conversion:
    """A conversion lets a policy of the `trained` embodiment observe and drive `robot`.

    Attributes:
        states: The conversion from the robot's states to the policy's.
        actions: The conversion from the policy's actions to the robot's.
    """

    def __init__(self, trained: Embodiment, robot: Embodiment, profile: Profile | None = None) -> None:
        """`profile` is that of the training data, whose spellings of rotations the policy is then given."""
        profile = profile or Profile.unknown(trained)
        self.states = VectorConversion(robot.state, trained.state, usual_target=profile.state)
        self.actions = VectorConversion(trained.action, robot.action, usual_source=profile.action)
        self._cameras = [camera.name for camera in trained.cameras]
        self._flips = trained.flips(robot)

    def observation(self, seen: Observation) -> Observation:
        """Return what the robot senses as the policy takes it, with only the policy's cameras."""
        pictures = {name: seen.pictures[name] for name in self._cameras}
        pictures |= {name: flipped(pictures[name], *flip) for name, flip in self._flips.items()}
        return Observation(pictures, self.states(seen.state))

    def situation(self, situation: Situation) -> Situation:
        """Return the robot's situation as the policy takes it."""
        previous = situation.previous_actions
        return replace(
            situation,
            history=list(map(self.observation, situation.history)),
            previous_actions=None if previous is None else self.actions.inverse(previous),
        )

    def describe(self) -> list[str]:
        """Return a phrase for each camera and each part that changes."""
        cameras = [f"camera {name} from {given} to {wanted}" for name, (given, wanted) in self._flips.items()]
        return [*cameras, *self.states.describe("state"), *self.actions.describe("action")]


def _scaling(source: Parts, target: Parts) -> Affine:
    """Return the map of grippers and units. It leaves a rotation whose form changes to `_change_forms`."""
    grippers = gripper_conversion(source, target)
    ratios = np.ones(width(source))
    for (old, where), new in zip(columns(source), target, strict=True):
        if old.open is None and old.rotation == new.rotation and old.has_unit:
            ratios[where] = unit_ratio(old.unit, new.unit) or 1
    return Affine(grippers.scale * ratios, grippers.offset)


def _change_forms(values: np.ndarray, source: Parts, target: Parts, usual: Columns | None) -> np.ndarray:
    """Write each rotation in the target's form. `usual` is the range of the target's columns."""
    if all(old.rotation == new.rotation for old, new in zip(source, target, strict=True)):
        return values
    rows = values.reshape(-1, width(source))
    changed = np.empty((len(rows), width(target)), np.float32)
    for (old, where), (new, place) in zip(columns(source), columns(target), strict=True):
        if old.rotation == new.rotation:
            changed[:, place] = rows[:, where]
            continue
        changed[:, place] = _in_form_of(new, rows[:, where], old)
        if usual and usual.low and usual.high:
            bounds = np.array([usual.low[place], usual.high[place]])
            changed[:, place] = rotations.spelled_within(changed[:, place], new, *bounds)
    return changed.reshape(*values.shape[:-1], width(target))


def _in_form_of(new: Part, rows: np.ndarray, old: Part) -> np.ndarray:
    """Return the rotations of the part `old` as those of `new`."""
    # SciPy would raise an error for these, where a rollout must see that the policy gave no valid action.
    is_valid = np.isfinite(rows).all(axis=1) & (rows.any(axis=1) | old.has_unit)
    changed = np.full((len(rows), new.size), np.nan)
    if is_valid.any():
        changed[is_valid] = rotations.store_part(rotations.load_part(rows[is_valid], old), new)
    return changed
