"""This module turns windows and situations into the batches that LeRobot's processors take."""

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
from embodia.policies.chunks import padded
from embodia.policies.lerobot.noise import draw_seed
from embodia.schema import Schema


class View(Schema):
    """A view is a camera, at the size at which the policy sees it."""

    camera: str
    size: tuple[int, int]  # height and width
    ALWAYS_STORED = ()

    def convert(self, frames: Tensor) -> Tensor:
        """Turn uint8 [frames, height, width, 3] into LeRobot's form: [frames, 3, *size], from 0 to 1."""
        return resize(frames.permute(0, 3, 1, 2) / 255, list(self.size))


class TransformConfig(Schema):
    """This configuration is what a checkpoint stores as `Robot.convention`. The processors hold the rest."""

    views: dict[str, View]  # by their keys in a batch
    flops: float = 0  # of training on one sample, if we trained the policy
    ALWAYS_STORED = ("flops",)


@dataclass(frozen=True)
class Offsets:
    """Offsets are the steps that a policy reads, counted from the present. LeRobot calls them delta indices.

    None stands for the present alone, in a tensor that has no axis of time.
    """

    pictures: list[int] | None
    states: list[int] | None
    actions: list[int]

    @classmethod
    def of(cls, config: Any) -> Self:
        """Read the offsets from LeRobot's configuration. Refuse a policy that does not learn by imitation."""
        if not config.action_delta_indices or config.reward_delta_indices:
            raise InputError(
                f"LeRobot's {config.type} does not learn chunks of actions from demonstrations. "
                "Choose another policy."
            )
        pictures = (
            getattr(config, "image_observation_delta_indices", None) or config.observation_delta_indices
        )
        states = getattr(config, "state_observation_delta_indices", None) or config.observation_delta_indices
        return cls(None if pictures == [0] else pictures, states, config.action_delta_indices)

    @property
    def window(self) -> WindowShape:
        """The shape of a window that holds all the offsets."""
        observed = [0, *(self.pictures or ()), *(self.states or ())]
        return WindowShape(
            past=-min(observed), future=max(observed), actions=max(self.actions) + 1, padded=True
        )

    @property
    def acting(self) -> "Offsets":
        """The offsets when acting. A world model trains on future frames, and acts from the present one."""
        return Offsets(_unless_future(self.pictures), _unless_future(self.states), self.actions)


def _unless_future(offsets: list[int] | None) -> list[int] | None:
    """Return offsets that do not reach into the future as they are, and others as the present alone."""
    return offsets if offsets and max(offsets) <= 0 else None


@dataclass(frozen=True)
class Sample:
    """A sample is one item of a LeRobot batch. Its mappings have LeRobot's keys."""

    task: str
    pictures: Mapping[str, Tensor]  # uint8 [frames, height, width, 3], until `on_device` converts them
    numbers: Mapping[str, Tensor]  # the state and the actions, in the robot's units
    padding: Mapping[str, Tensor]  # bool [steps]: which steps lie outside the episode
    seed: int
    augmentation: Augmentation | None = None


class Transform:
    """A transform makes the samples that LeRobot's own data set would give. `config` is LeRobot's."""

    def __init__(self, config: Any, embodiment: Embodiment, views: Mapping[str, View]) -> None:
        self.offsets = Offsets.of(config)
        self.embodiment = embodiment
        self.views = views

    def of_window(self, window: Window, seed: int) -> Sample:
        """Return the sample to train on for a window of a recorded episode."""

        def rows(key: str, offsets: list[int]) -> np.ndarray:
            first = min(offsets)
            return window.rows(key, first, max(offsets) + 1)[np.subtract(offsets, first)]

        offsets = self.offsets
        frames = np.add(offsets.pictures or [0], window.shape.past)
        pictures = {key: window.pictures(view.camera)[frames] for key, view in self.views.items()}
        numbers = {STATE: rows(STATE, offsets.states or [0]), ACTION: rows(ACTION, offsets.actions)}
        return self._sample(window.task, pictures, numbers, offsets, window.real_steps, seed)

    def of_situation(self, situation: Situation) -> Sample:
        """Return the sample to act on. The oldest observation stands in for any that are older."""

        def observations(offsets: list[int] | None) -> list[Observation]:
            present = len(situation.history) - 1
            return [situation.history[max(present + offset, 0)] for offset in offsets or [0]]

        offsets = self.offsets.acting
        pictures = {
            key: np.stack(
                [observation.pictures[view.camera] for observation in observations(offsets.pictures)]
            )
            for key, view in self.views.items()
        }
        numbers = {STATE: np.stack([observation.state for observation in observations(offsets.states)])}
        seed = draw_seed(np.random.default_rng([situation.seed, situation.step]))
        return self._sample(situation.task, pictures, numbers, offsets, range(-situation.step, 1), seed)

    def blank(self, task: str, state: np.ndarray | None = None, actions: np.ndarray | None = None) -> Sample:
        """Return a sample to train on that has black pictures. A state or actions not given are zero."""
        offsets = self.offsets
        if state is None:
            state = np.zeros(width(self.embodiment.state))
        if actions is None:
            actions = np.zeros((1, width(self.embodiment.action)))
        frames = len(offsets.pictures or [0])
        pictures = {key: np.zeros((frames, *view.size, 3), np.uint8) for key, view in self.views.items()}
        numbers = {
            STATE: np.stack([state] * len(offsets.states or [0])),
            ACTION: padded(actions, len(offsets.actions)),
        }
        return self._sample(task, pictures, numbers, offsets, range(max(offsets.actions) + 1), seed=0)

    def _sample(
        self,
        task: str,
        pictures: Mapping[str, np.ndarray],
        numbers: Mapping[str, np.ndarray],
        offsets: Offsets,
        in_episode: range,
        seed: int,
    ) -> Sample:
        """Assemble a sample from arrays with an axis of time. Offsets outside `in_episode` are padding."""
        offsets_by_key = dict.fromkeys(pictures, offsets.pictures)
        offsets_by_key |= {STATE: offsets.states, ACTION: offsets.actions}
        number_tensors = {}
        for key, rows in numbers.items():
            if rows.size:  # a robot may have no state
                number_tensors[key] = torch.tensor(
                    rows if offsets_by_key[key] else rows[0], dtype=torch.float32
                )
        padding = {}
        for key in (*pictures, *number_tensors):
            steps = offsets_by_key[key]
            if steps:
                padding[f"{key}_is_pad"] = torch.tensor([step not in in_episode for step in steps])
        picture_tensors = {key: torch.from_numpy(frames) for key, frames in pictures.items()}
        return Sample(task, picture_tensors, number_tensors, padding, seed)

    def on_device(self, sample: Sample, device: torch.device) -> Sample:
        """Upload a sample's pictures, and resize and augment them there. One frame loses its axis of time."""
        clips = [
            view.convert(devices.upload(sample.pictures[key], device)) for key, view in self.views.items()
        ]
        if sample.augmentation:
            clips = sample.augmentation(clips)
        pictures = {key: clip.squeeze(0) for key, clip in zip(self.views, clips, strict=True)}
        return replace(sample, pictures=pictures)


def batch_of(samples: Sequence[Sample], preprocessor: Any, device: torch.device) -> dict[str, Any]:
    """Stack samples that have been through `Transform.on_device`, and preprocess the batch."""

    def stacked(field: str) -> dict[str, Tensor]:
        items = [getattr(sample, field) for sample in samples]
        return {key: torch.stack([item[key] for item in items]).to(device) for key in items[0]}

    padding = stacked("padding")
    action_padding = {key: mask for key, mask in padding.items() if key.startswith(ACTION)}
    # These bypass the preprocessor, where a step that resizes would take a picture's padding for a picture.
    observation_padding = {key: mask for key, mask in padding.items() if key not in action_padding}
    tasks = {"task": [sample.task for sample in samples]}
    return (
        preprocessor(stacked("pictures") | stacked("numbers") | action_padding | tasks) | observation_padding
    )
