"""This module warns about observations that a policy cannot make sense of, which usually means a fault."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from embodia.embodiment import Embodiment, Observation, Parts, columns
from embodia.policies.profile import Profile

_FAR_OUTSIDE = 0.5  # of a column's range, beyond either end
_LEAST_RANGE = 0.25  # a column that hardly moved is judged by this share of the widest range in its part
_NOISE = 0.02  # in radians, metres or fractions
_FAR_SMALLER = 5  # radians are 57 times smaller than degrees, and the pose may hide most of that
_COLUMNS_NAMED = 3
_BRIGHTEST_BLACK = 16  # of 255, which allows for a covered sensor's noise
_SAMPLED_SIDE = 64  # pixels
_FROZEN_SECONDS_MOVING = 0.5
_FROZEN_SECONDS_STILL = 3.0  # a simulator's picture of a robot that stands still does not change either
_FROZEN_REPEATS = 2
_UNITS_ADVICE = "Check the robot's units, its calibration and the order of its joints."


def magnitude(parts: Parts, states: np.ndarray) -> np.ndarray:
    """Return the second largest absolute value of states [..., state_dim], apart from their grippers.

    The largest is passed over, as it may be that of a gripper which is not labelled as one.
    """
    is_arm = np.array([part.meaning != "gripper" for part in parts for _ in range(part.size)], bool)
    if is_arm.sum() < 2:
        return np.zeros(states.shape[:-1])
    return np.sort(np.abs(states[..., is_arm]), axis=-1)[..., -2]


@dataclass
class _Repeats:
    """These counts say for how long a camera has given the same picture."""

    picture: np.ndarray
    state: np.ndarray  # when the picture first came
    observations: int = 0
    steps: int = 0


class Watcher:
    """A watcher follows one robot's observations, and gives each warning once."""

    def __init__(self, embodiment: Embodiment, profile: Profile) -> None:
        self._embodiment = embodiment
        self._profile = profile
        self._given: set[str] = set()
        self._repeats: dict[str, _Repeats] = {}

    def check(self, observation: Observation, steps: int = 1) -> list[str]:
        """Return the new warnings. `steps` is the number of control steps since the last observation."""
        found = dict(self._about_state(observation.state))
        for camera, picture in observation.pictures.items():
            found.update(self._about_picture(camera, picture, observation.state, steps))
        new = [warning for subject, warning in found.items() if subject not in self._given]
        self._given.update(found)
        return new

    def _about_state(self, state: np.ndarray) -> Iterator[tuple[str, str]]:
        """Yield the subject and the text of a warning, if the state is unlike those in the training data."""
        trained = self._profile.state
        if not trained.low or not trained.high:
            return
        low, high = np.array([trained.low, trained.high])
        ranges = high - low
        for _, where in columns(self._embodiment.state):
            ranges[where] = np.maximum(ranges[where], _LEAST_RANGE * ranges[where].max())
        tolerance = _FAR_OUTSIDE * ranges + _NOISE
        outside = np.flatnonzero((state < low - tolerance) | (state > high + tolerance))
        size = float(magnitude(self._embodiment.state, state))
        usual_size = self._profile.min_state_magnitude or 0
        if len(outside):
            examples = "; ".join(
                f"{trained.names[column]} is {state[column]:.3g}, against {low[column]:.3g} to "
                f"{high[column]:.3g}"
                for column in outside[:_COLUMNS_NAMED]
            )
            text = f"The state is far outside the training data, as with radians for degrees: {examples}."
            yield "state", f"{text} {_UNITS_ADVICE}"
        elif size * _FAR_SMALLER + _NOISE < usual_size:  # small numbers lie inside any range that holds 0
            text = (
                "The state is far smaller than in the training data, as with radians for degrees: its values "
                f"reach about {size:.3g}, against {usual_size:.3g} or more."
            )
            yield "state", f"{text} {_UNITS_ADVICE}"

    def _about_picture(
        self, camera: str, picture: np.ndarray, state: np.ndarray, steps: int
    ) -> Iterator[tuple[str, str]]:
        """Yield the subject and the text of a warning, if a camera is black or frozen."""
        stride = max(min(picture.shape[:2]) // _SAMPLED_SIDE, 1)
        sampled = picture[::stride, ::stride]
        if sampled.max() <= _BRIGHTEST_BLACK:
            yield f"black {camera}", f"The camera {camera} is black. Check its cable, its cap and the light."
            return
        repeats = self._repeats.get(camera)
        if repeats is None or not np.array_equal(sampled, repeats.picture):
            self._repeats[camera] = _Repeats(sampled.copy(), np.array(state))
            return
        repeats.observations += 1
        repeats.steps += steps
        has_moved = (np.abs(state - repeats.state) > _NOISE).any()
        seconds = _FROZEN_SECONDS_MOVING if has_moved else _FROZEN_SECONDS_STILL
        if repeats.steps >= seconds * self._embodiment.fps and repeats.observations >= _FROZEN_REPEATS:
            text = f"The camera {camera} seems frozen, as its picture stays exactly the same. Restart it."
            yield f"frozen {camera}", text
