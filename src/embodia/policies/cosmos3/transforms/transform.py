"""This module defines how the model sees one embodiment: its canvas, its rows and its prompt."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from embodia.embodiment import width
from embodia.policies import Robot
from embodia.policies.actions import ActionSpace, Range
from embodia.policies.augment import Augmentation
from embodia.policies.cosmos3.model.layout import FRAMES_PER_LATENT
from embodia.policies.cosmos3.transforms.canvas import Canvas, Size
from embodia.policies.cosmos3.transforms.prompt import PromptForm, idle_rows
from embodia.schema import Schema

_PIXELS_PER_VAE_BATCH = 2**23


class TransformConfig(Schema):
    """This configuration is settled before training, and every checkpoint stores it as `Robot.convention`.

    `RobotSettings` describes the fields that a recipe can set.
    """

    domain: int
    cameras: tuple[str, ...]
    view_size: Size
    canvas: Size
    framing: str
    prompt: Literal["json", "plain"]
    state_row: bool
    rot6d: bool
    relative_poses: bool
    action_range: Range | None  # None leaves the values as they are
    state_range: Range | None
    counts_idle: bool = True  # in the prompt, when acting; NVIDIA's DROID server leaves the field out
    ALWAYS_STORED = ("counts_idle",)

    @property
    def reads_state(self) -> bool:
        """Whether the policy needs the robot's state in order to act."""
        return self.state_row or self.relative_poses


class Transform:
    """A transform turns one robot's pictures, numbers and task into model input, to train and to act."""

    def __init__(self, robot: Robot, chunk: int) -> None:
        config = TransformConfig(**robot.convention)
        self.config = config
        self.fps = robot.embodiment.fps
        self.chunk = chunk
        self.canvas = Canvas(len(config.cameras), config.view_size, config.canvas)
        self.space = ActionSpace(
            robot.embodiment,
            rot6d=config.rot6d,
            relative=config.relative_poses,
            action_range=config.action_range,
            state_range=config.state_range,
        )
        self.width = width(self.space.action_parts)  # of an action, as the model sees it
        self.state_rows = 1 if config.state_row else 0
        self.row_count = self.state_rows + chunk
        self.latent_shape = (1 + chunk // FRAMES_PER_LATENT, *self.canvas.latent_size)
        self.prompt = PromptForm(
            config.prompt, config.framing, config.canvas, self.fps, chunk, self.row_count
        )

    @property
    def pixels_per_clip(self) -> int:
        """The pixels on the canvases of the present frame and of a chunk's frames."""
        height, width = self.canvas.size
        return (self.chunk + 1) * height * width

    @property
    def clips_per_vae_batch(self) -> int:
        """The number of clips that the VAE encodes together. One of DROID's fills a device by itself."""
        return max(_PIXELS_PER_VAE_BATCH // self.pixels_per_clip, 1)

    @property
    def channels_needed(self) -> int:
        """The width of the widest row, for which the model's `action_dim` must have room."""
        if self.config.state_row:
            return max(self.width, width(self.space.state_parts))
        return self.width

    def rows(self, state: np.ndarray, actions: np.ndarray | None, channels: int) -> tuple[np.ndarray, int]:
        """Return the normalised rows, float32 [row_count, channels], and how many of them are idle.

        `state` is [state_dim] and `actions` is [chunk, action_dim], both in the robot's units. The channels
        that are left over are zero, and so are the actions' rows if there are no actions.
        """
        space = self.space
        rows = np.zeros((self.row_count, channels), np.float32)
        checked_for_idling = []
        if self.config.state_row:
            model_state = space.states(state[None], state)
            rows[0, : model_state.shape[1]] = space.scale_state(model_state)[0]
            if space.state_is_an_action:
                checked_for_idling.append(model_state)
        if actions is None:
            return rows, 0
        model_actions = space.actions(actions, state)
        rows[-self.chunk :, : self.width] = space.scale_actions(model_actions)
        checked_for_idling.append(model_actions)
        return rows, idle_rows(np.concatenate(checked_for_idling), space.action_parts, self.fps)

    def commands(self, rows: np.ndarray, state: np.ndarray) -> np.ndarray:
        """Turn the model's rows into the robot's actions, [chunk, action_dim]. This undoes `rows`."""
        return self.space.commands(rows[-self.chunk :, : self.width], state)

    def draw(self, pictures: Sequence[Tensor], augmentation: Augmentation | None = None) -> Tensor:
        """Draw each camera's uint8 [frames, height, width, 3] on a canvas, uint8 [frames, 3, *size]."""
        views = map(self.canvas.view, pictures)
        return self.canvas.draw(augmentation(views) if augmentation else list(views))

    def blank(self, frames: int) -> list[Tensor]:
        """Return the black pictures that stand in for those of a robot without a camera."""
        return [torch.zeros(frames, *self.config.view_size, 3, dtype=torch.uint8)]

    def crop(self, latents: Tensor) -> Tensor:
        """Drop the latents of the canvas's padding. Not encoding the padding would change the rest."""
        _, height, width = self.latent_shape
        return latents[..., :height, :width]
