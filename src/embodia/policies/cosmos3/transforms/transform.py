"""How the model sees one embodiment. It is settled before training, and stored with every checkpoint."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from embodia.embodiment import width
from embodia.policies import Robot
from embodia.policies.actions import ActionSpace, Range
from embodia.policies.augment import Augmentation
from embodia.policies.cosmos3.model.generator import FRAMES_PER_LATENT
from embodia.policies.cosmos3.transforms.canvas import Canvas, Size
from embodia.policies.cosmos3.transforms.prompt import PromptForm, idle_rows
from embodia.schema import Schema

_PIXELS_PER_PASS = 2**23


class TransformConfig(Schema):
    domain: int
    cameras: tuple[str, ...]
    view_size: Size
    canvas: Size
    framing: str
    prompt: Literal["json", "plain"]
    state_row: bool
    rot6d: bool
    relative_poses: bool
    action_range: Range | None
    state_range: Range | None
    counts_idle: bool = True  # when acting; NVIDIA's DROID server leaves the field out
    ALWAYS_STORED = ("counts_idle",)

    @property
    def reads_state(self) -> bool:
        return self.state_row or self.relative_poses


class Transform:
    """Turns one embodiment's pictures, numbers and task into model input, in training and in inference."""

    def __init__(self, robot: Robot, chunk: int) -> None:
        embodiment, convention = robot.embodiment, TransformConfig(**robot.convention)
        self.convention, self.fps, self.chunk = convention, embodiment.fps, chunk
        self.canvas = Canvas(len(convention.cameras), convention.view_size, convention.canvas)
        self.space = ActionSpace(
            embodiment,
            rot6d=convention.rot6d,
            relative=convention.relative_poses,
            action_range=convention.action_range,
            state_range=convention.state_range,
        )
        self.width = width(self.space.action_parts)
        self.row_count = chunk + convention.state_row
        self.latent_shape = (1 + chunk // FRAMES_PER_LATENT, *self.canvas.latent_size)
        self.prompt = PromptForm(
            convention.prompt, convention.framing, convention.canvas, self.fps, chunk, self.row_count
        )

    @property
    def clips_per_pass(self) -> int:
        """Of the VAE. Small clips go together, and one of DROID's fills a device by itself."""
        return max(_PIXELS_PER_PASS // ((self.chunk + 1) * self.canvas.size[0] * self.canvas.size[1]), 1)

    @property
    def channels_needed(self) -> int:
        return max(self.width, width(self.space.state_parts) * self.convention.state_row)

    def rows(self, state: np.ndarray, actions: np.ndarray | None, channels: int) -> tuple[np.ndarray, int]:
        """The normalised rows, padded to `channels`, and how many are idle. Without actions, theirs are 0."""
        space, rows = self.space, np.zeros((self.row_count, channels), np.float32)
        counted = []
        if self.convention.state_row:
            seen = space.states(state[None], state)
            rows[0, : seen.shape[1]] = space.scale_state(seen)[0]
            counted += [seen] if space.state_is_an_action else []
        if actions is None:
            return rows, 0
        seen = space.actions(actions, state)
        rows[-self.chunk :, : self.width] = space.scale_actions(seen)
        return rows, idle_rows(np.concatenate([*counted, seen]), space.action_parts, self.fps)

    def commands(self, rows: np.ndarray, state: np.ndarray) -> np.ndarray:
        return self.space.commands(rows[-self.chunk :, : self.width], state)

    def draw(self, pictures: Sequence[Tensor], augmentation: Augmentation | None = None) -> Tensor:
        """The canvas, from each camera's uint8 [frames, height, width, 3]."""
        views = map(self.canvas.view, pictures)
        return self.canvas.draw(augmentation(views) if augmentation else list(views))

    def blank(self, frames: int) -> list[Tensor]:
        """What stands in for the pictures of a robot that has no camera."""
        return [torch.zeros(frames, *self.convention.view_size, 3, dtype=torch.uint8)]

    def crop(self, latents: Tensor) -> Tensor:
        """Drops the latents of the padding. Not encoding the padding would change the rest."""
        return latents[..., : self.latent_shape[1], : self.latent_shape[2]]
