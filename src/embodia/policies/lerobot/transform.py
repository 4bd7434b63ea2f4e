"""From windows and situations to the batches that LeRobot's processors take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.functional import resize

from embodia.datasets.episode import ACTION, STATE
from embodia.datasets.windows import Window, WindowShape
from embodia.embodiment import Embodiment, Observation, Situation, width
from embodia.errors import InputError
from embodia.platform import devices
from embodia.policies.augment import Augmentation
from embodia.schema import Schema


class View(Schema):
    camera: str
    size: tuple[int, int]  # height and width
    ALWAYS_STORED = ()

    def of(self, frames: Tensor) -> Tensor:
        """From uint8 [frames, height, width, 3] to LeRobot's form."""
        return resize(frames.permute(0, 3, 1, 2) / 255, list(self.size))


class TransformConfig(Schema):
    views: dict[str, View]  # by their keys in a batch
    flops: float = 0  # of training on a sample, if we trained it
    ALWAYS_STORED = ("flops",)


@dataclass(frozen=True)
class Offsets:
    """The frames that a policy reads, counted from now. None is now alone, without an axis of time."""

    pictures: list[int] | None
    states: list[int] | None
    actions: list[int]

    @classmethod
    def of(cls, config: Any) -> Self:
        if not config.action_delta_indices or config.reward_delta_indices:
            raise InputError(
                f"LeRobot's {config.type} does not learn chunks of actions from demonstrations. "
                "Choose another policy."
            )
        pictures, states = (
            getattr(config, f"{kind}_observation_delta_indices", None) or config.observation_delta_indices
            for kind in ("image", "state")
        )
        return cls(None if pictures == [0] else pictures, states, config.action_delta_indices)

    @property
    def window(self) -> WindowShape:
        seen = [0, *(self.pictures or ()), *(self.states or ())]
        return WindowShape(past=-min(seen), future=max(seen), actions=max(self.actions) + 1, padded=True)

    @property
    def acting(self) -> "Offsets":
        """A world model trains on future frames, and acts from the present one."""
        pictures, states = (o if o and max(o) <= 0 else None for o in (self.pictures, self.states))
        return Offsets(pictures, states, self.actions)


@dataclass(frozen=True)
class Sample:
    task: str
    pictures: Mapping[str, Tensor]  # uint8 [frames, height, width, 3], and later floats as LeRobot has them
    numbers: Mapping[str, Tensor]
    padding: Mapping[str, Tensor]  # which frames lie outside the episode
    seed: int
    augmentation: Augmentation | None = None


class Transform:
    def __init__(self, config: Any, embodiment: Embodiment, views: Mapping[str, View]) -> None:
        self.offsets, self.embodiment, self.views = Offsets.of(config), embodiment, views

    def of_window(self, window: Window, seed: int) -> Sample:
        def rows(key: str, offsets: list[int]) -> np.ndarray:
            return window.rows(key, min(offsets), max(offsets) + 1)[np.subtract(offsets, min(offsets))]

        offsets, length = self.offsets, window.dataset.lengths[window.episode]
        frames = np.add(offsets.pictures or [0], window.shape.past)
        pictures = {key: window.pictures(view.camera)[frames] for key, view in self.views.items()}
        numbers = {STATE: rows(STATE, offsets.states or [0]), ACTION: rows(ACTION, offsets.actions)}
        return self._sample(
            window.task, pictures, numbers, offsets, range(-window.frame, length - window.frame), seed
        )

    def of_situation(self, situation: Situation) -> Sample:
        def seen(offsets: list[int] | None) -> list[Observation]:
            return [situation.history[max(len(situation.history) - 1 + ago, 0)] for ago in offsets or [0]]

        offsets = self.offsets.acting
        pictures = {
            key: np.stack([then.pictures[view.camera] for then in seen(offsets.pictures)])
            for key, view in self.views.items()
        }
        numbers = {STATE: np.stack([then.state for then in seen(offsets.states)])}
        seed = int(np.random.default_rng([situation.seed, situation.step]).integers(2**63))
        return self._sample(situation.task, pictures, numbers, offsets, range(-situation.step, 1), seed)

    def blank(self, task: str, state: np.ndarray | None = None, actions: np.ndarray | None = None) -> Sample:
        """A sample to train on, with black pictures. What is not given is zero."""
        offsets, robot = self.offsets, self.embodiment
        state = np.zeros(width(robot.state)) if state is None else state
        actions = np.zeros((1, width(robot.action))) if actions is None else actions
        frames = len(offsets.pictures or [0])
        pictures = {key: np.zeros((frames, *view.size, 3), np.uint8) for key, view in self.views.items()}
        numbers = {
            STATE: np.stack([state] * len(offsets.states or [0])),
            ACTION: actions[np.minimum(np.arange(len(offsets.actions)), len(actions) - 1)],
        }
        return self._sample(task, pictures, numbers, offsets, range(max(offsets.actions) + 1), 0)

    def _sample(
        self,
        task: str,
        pictures: Mapping[str, np.ndarray],
        numbers: Mapping[str, np.ndarray],
        offsets: Offsets,
        episode: range,
        seed: int,
    ) -> Sample:
        """`episode` has the offsets that lie inside it."""
        timed = dict.fromkeys(pictures, offsets.pictures) | {STATE: offsets.states, ACTION: offsets.actions}
        numbers = {key: rows if timed[key] else rows[0] for key, rows in numbers.items() if rows.size}
        return Sample(
            task,
            {key: torch.from_numpy(frames) for key, frames in pictures.items()},
            {key: torch.tensor(rows, dtype=torch.float32) for key, rows in numbers.items()},
            {
                f"{key}_is_pad": torch.tensor([offset not in episode for offset in its])
                for key in (*pictures, *numbers)
                if (its := timed[key])
            },
            seed,
        )

    def on_device(self, sample: Sample, device: torch.device) -> Sample:
        frames = [view.of(devices.upload(sample.pictures[key], device)) for key, view in self.views.items()]
        frames = sample.augmentation(frames) if sample.augmentation else frames
        return replace(sample, pictures={k: f.squeeze(0) for k, f in zip(self.views, frames, strict=True)})


def batch_of(samples: Sequence[Sample], preprocessor: Any, device: torch.device) -> dict[str, Any]:
    """For samples whose pictures are on the device."""

    def stacked(part: str) -> dict[str, Tensor]:
        its = [getattr(sample, part) for sample in samples]
        return {key: torch.stack([one[key] for one in its]).to(device) for key in its[0]}

    padding = stacked("padding")
    # A step that resizes would take a picture's padding for a picture.
    later = {key: padding.pop(key) for key in list(padding) if not key.startswith(ACTION)}
    tasks = [sample.task for sample in samples]
    return preprocessor(stacked("pictures") | stacked("numbers") | padding | {"task": tasks}) | later
