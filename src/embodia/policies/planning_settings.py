"""This module holds the user's settings for asking a planner, and fits a planner to a robot's cameras."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat, StringConstraints

from embodia.embodiment import Camera, Orientation, flipped
from embodia.errors import InputError
from embodia.policies.planning import Question
from embodia.schema import Schema

SECTION = "planner"  # of --set

# These are the cameras that Embodia tuned a planner on, in order, for each robot whose data it learnt from.
# A model from elsewhere has none.
type CameraSets = tuple[tuple[Camera, ...], ...]

_Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class AskingSettings(Schema):
    """These settings, under `planner` in --set, hold in `eval`, `serve` and `drive` alike."""

    interval: PositiveFloat = 1.0
    """The planner is asked every so many seconds."""
    subtasks: tuple[_Text, ...] = ()
    """Only these texts and `done` are taken as answers, and by default any text is. A model that Embodia did
    not tune is shown the list, which it needs in order to answer in the words that the policy knows."""
    cameras: tuple[str, ...] = ()
    """The planner sees these cameras. For a tuned planner, name one for each camera that it was tuned on, in
    that order. By default a tuned planner sees the cameras that it was tuned on, and any other sees all."""
    model: str | None = None
    """This is the name of the model on a chat server. By default it is the server's only one."""
    timeout: PositiveFloat = 60
    """A question has failed if a chat server is silent for this many seconds."""
    jpeg: bool = False
    """If true, pictures go to a chat server as JPEG and not as PNG, which suits a slow network."""
    request: dict[str, Any] = Field(default_factory=dict)
    """These fields are added to each request to a chat server, and `null` removes one. Requests have a
    `temperature` of 0 and `max_tokens` of 48, so a model that thinks before it answers needs something like
    `planner.request.max_tokens=2000`."""
    ALWAYS_STORED: ClassVar[tuple[str, ...]] = ("interval",)


class LiveAskingSettings(AskingSettings):
    """These settings are for a planner that runs against a clock, as in `serve` and `drive`."""

    # The default is below a policy's own timeout.
    wait: NonNegativeFloat = 8
    """In `serve` and `drive`, an episode waits at most this many seconds for its first subtask. It then
    starts with the whole task as the policy's instruction."""


@dataclass(frozen=True)
class Questioner:
    """A questioner turns what one robot sees into questions for one planner."""

    cameras: Sequence[tuple[str, Orientation, Orientation]]  # each name, how it lies, and how it must lie
    choices: Sequence[str]
    lists_choices: bool

    @classmethod
    def of(cls, offered: Sequence[Camera], camera_sets: CameraSets, settings: AskingSettings) -> Self:
        """Choose among the `offered` cameras for a planner that was tuned on `camera_sets`, or refuse."""
        by_name = {camera.name: camera for camera in offered}
        tuned_on = _nearest(camera_sets, by_name, settings.cameras)
        names = list(settings.cameras) or [camera.name for camera in tuned_on or offered]
        if not names:
            raise InputError("A planner needs pictures, and there is no camera. Leave --planner out.")
        missing = [name for name in names if name not in by_name]
        if missing:
            raise InputError(
                f"The planner needs the camera {missing[0]}, and there is only {', '.join(by_name) or 'none'}"
                f". Name those to show it with --set {SECTION}.cameras=[NAME,...]."
            )
        if tuned_on and len(names) != len(tuned_on):
            raise InputError(
                f"The planner was tuned on the cameras {', '.join(camera.name for camera in tuned_on)}. "
                f"Name one for each of them in {SECTION}.cameras, in that order."
            )
        cameras = []
        for index, name in enumerate(names):
            given = by_name[name].orientation or "upright"
            wanted = (tuned_on[index].orientation or given) if tuned_on else "upright"
            cameras.append((name, given, wanted))
        # A tuned planner knows its subtasks, and never saw a list of them in its prompt.
        return cls(cameras, settings.subtasks, lists_choices=not tuned_on)

    def question(self, pictures: Mapping[str, np.ndarray], goal: str, so_far: Sequence[str]) -> Question:
        """Return the question about one moment, given each camera's picture."""
        shown = [flipped(pictures[name], given, wanted) for name, given, wanted in self.cameras]
        return Question(shown, goal, tuple(so_far), self.choices, self.lists_choices)


def _nearest(
    camera_sets: CameraSets, offered: Mapping[str, Camera], named: Sequence[str]
) -> tuple[Camera, ...]:
    """Return the set that best fits the cameras which the user has `named`, or else those on offer."""

    def fit(cameras: tuple[Camera, ...]) -> tuple[int, ...]:
        names = [camera.name for camera in cameras]
        alike = sum(offered.get(camera.name) == camera for camera in cameras)
        if named:
            return len(names) == len(named), names == list(named), alike
        return offered.keys() >= set(names), len(names), alike

    return max(camera_sets, key=fit, default=())


def refuse_without_planner(overrides: Mapping[str, Any]) -> None:
    """Refuse a key under `planner`, for a command that was given no planner."""
    for key in overrides:
        if key.partition(".")[0] == SECTION:
            raise InputError(f"{key} is set, and there is no planner. Add --planner, or remove the key.")
