"""This module keeps a policy's actions within a range and a largest step, by default as in training."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from pydantic import field_validator

from embodia.embodiment import Embodiment, Parts, columns, width
from embodia.errors import InputError, suggestion
from embodia.platform.config import settings
from embodia.platform.config.dotted import flatten, is_within
from embodia.policies.profile import Profile
from embodia.realtime import motion
from embodia.schema import Schema

SECTION = "limits"  # of --set

# One number is for all columns, a list has one for each, and a map goes by the names of columns or of parts.
type PerColumn = float | tuple[float, ...] | dict[str, float]


class LimitSettings(Schema):
    """These settings replace the limits that the training data gives, and are in that data's units."""

    low: PerColumn | None = None
    """This is the lowest value that an action may have, in the policy's units. Give one number for all
    columns, a list with one for each, or numbers by the name of a column or a part, as in
    `limits.low.gripper=0`. By default it is the lowest in the training data."""
    high: PerColumn | None = None
    """This is the highest value that an action may have, in any of the forms that `low` takes. By default it
    is the highest in the training data."""
    max_step: PerColumn | None = None
    """This is the largest change from one action to the next, in any of the forms that `low` takes. By
    default it is the largest in the training data, and deltas and velocities have none."""

    @field_validator("low", "high", "max_step", mode="wrap")
    @classmethod
    def _take_any_form(cls, value: Any, validate: Any) -> Any:
        try:
            # --set takes a name such as elbow.pos for two nested keys.
            return validate(flatten(value) if isinstance(value, Mapping) else value)
        except ValueError as error:
            raise ValueError("give a number, a list with one for each column, or numbers by name") from error

    @classmethod
    def split_from(cls, overrides: Mapping[str, Any]) -> tuple[Self, dict[str, Any]]:
        """Read the keys of --set that lie under `limits`, and return the settings with the other keys."""
        rest = {key: value for key, value in overrides.items() if not is_within(key, [SECTION])}
        return settings.of_section(SECTION, cls, overrides), rest


class Limits:
    """Limits bound each column of an action, and its change from the action before.

    `low`, `high` and `max_step` are float32 [action_dim], and infinite where there is no limit. A delta or a
    velocity is a step already, so by default it has only a range.
    """

    def __init__(self, embodiment: Embodiment, profile: Profile, chosen: LimitSettings | None = None) -> None:
        chosen = chosen or LimitSettings()
        self.embodiment = embodiment
        self.profile = profile
        self.names = profile.action.names
        size = width(embodiment.action)
        self.low = self._replaced(profile.action.low or [-np.inf] * size, chosen.low, "low")
        self.high = self._replaced(profile.action.high or [np.inf] * size, chosen.high, "high")
        trained_step = _trained_step(embodiment.action, profile)
        self.max_step = self._replaced(trained_step, chosen.max_step, "max_step")
        # A robot lags behind its commands, so an action may lie further from its pose than from the last one.
        trained_lead = np.maximum(trained_step, profile.max_tracking_error or 0)
        self._max_lead = self._replaced(trained_lead, chosen.max_step, "max_step")
        for name, low, high, step in zip(self.names, self.low, self.high, self.max_step, strict=True):
            if low > high:
                raise InputError(
                    f"The limits of {name} run from {low:g} down to {high:g}. Set {SECTION}.low below "
                    f"{SECTION}.high. An end that you do not set is the training data's."
                )
            if step <= 0:
                raise InputError(f"{SECTION}.max_step of {name} is {step:g}. Give a number above 0.")

    @property
    def are_unknown(self) -> bool:
        """Whether nothing is limited, as neither the training data nor the user gave a limit."""
        return not np.isfinite([self.low, self.high, self.max_step]).any()

    def describe(self) -> dict[str, list[float | None]]:
        """Return the limits as JSON values, in which None means no limit."""
        limits = {"low": self.low, "high": self.high, "max_step": self.max_step}
        return {key: np.where(np.isfinite(row), row, np.array(None)).tolist() for key, row in limits.items()}

    def within_range(self, action: np.ndarray) -> np.ndarray:
        """Return the nearest action, [action_dim], that lies in the range."""
        action = np.array(action, np.float32)
        for part, where in columns(self.embodiment.action):
            bounds = np.array([self.low[where], self.high[where]])
            is_outside = (action[where] != np.clip(action[where], *bounds)).any()
            if part.rotation and is_outside and np.isfinite(bounds).all():
                # The same rotation can be written with other numbers, and clipping those would turn the arm.
                action[where] = motion.same_rotation_near(part, action[where], bounds.mean(axis=0))
        return self._clipped(action, self.low, self.high)

    def limit(self, action: np.ndarray, previous: np.ndarray | None) -> np.ndarray:
        """Limit one action, [action_dim]. `previous` is the one before it, with NaN in unknown columns.

        The step is limited last, so a robot that stands outside the range comes in gradually.
        """
        action = self.within_range(action)
        return action if previous is None else self._near(action, previous, self.max_step)

    def limit_chunk(self, chunk: np.ndarray, state: np.ndarray) -> np.ndarray:
        """Limit a chunk, [steps, action_dim], that starts from the pose which `state` shows."""
        pose = motion.measured_pose(self.embodiment, state, self.profile)
        limited = [self._near(self.within_range(chunk[0]), pose, self._max_lead)]
        for action in chunk[1:]:
            limited.append(self.limit(action, limited[-1]))
        return np.stack(limited)

    def _near(self, action: np.ndarray, previous: np.ndarray, distance: np.ndarray) -> np.ndarray:
        previous = np.where(np.isnan(previous), action, previous)
        for part, where in columns(self.embodiment.action):
            if part.meaning == "rotation":
                previous[where] = motion.same_rotation_near(part, previous[where], action[where])
        return self._clipped(action, previous - distance, previous + distance)

    def _clipped(self, action: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """Clip an action. A quaternion that this changes gets its length of 1 back."""
        clipped = np.clip(action, low, high).astype(np.float32)
        for part, where in columns(self.embodiment.action):
            if part.rotation in motion.QUATERNIONS and (clipped[where] != action[where]).any():
                clipped[where] /= np.linalg.norm(clipped[where]) or 1
        return clipped

    def _replaced(
        self, trained: Sequence[float] | np.ndarray, chosen: PerColumn | None, key: str
    ) -> np.ndarray:
        """Return the trained limits, with the user's in their place where there are any."""
        limits = np.array(trained, np.float32)
        if isinstance(chosen, dict):
            places: dict[str, int | slice] = {part.name: at for part, at in columns(self.embodiment.action)}
            places |= {name: column for column, name in enumerate(self.names)}
            for name, value in chosen.items():
                if name not in places:
                    raise InputError(
                        f"{SECTION}.{key}: the action has no '{name}'. {suggestion(name, places)}"
                    )
                limits[places[name]] = value
        elif isinstance(chosen, tuple) and len(chosen) != len(limits):
            raise InputError(
                f"{SECTION}.{key} has {len(chosen)} values. Give one for each of {', '.join(self.names)}."
            )
        elif chosen is not None:
            limits[:] = chosen
        return limits


def _trained_step(parts: Parts, profile: Profile) -> np.ndarray:
    """Return each column's largest step in training. One that never moved takes the largest of its part."""
    steps = np.array(profile.max_step or [np.inf] * width(parts))
    for part, where in columns(parts):
        if part.meaning.endswith(("_delta", "_velocity")):
            steps[where] = np.inf
        else:
            steps[where] = np.where(steps[where] > 0, steps[where], steps[where].max() or np.inf)
    return steps
