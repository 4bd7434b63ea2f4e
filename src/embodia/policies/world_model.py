"""This module defines what `embodia imagine` asks of a policy that also predicts video."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
from PIL import Image

type PredictionMode = Literal["forward_dynamics", "policy", "inverse_dynamics"]


@dataclass(frozen=True)
class ChunkRequest:
    """A request asks a world model for one chunk of one episode. Its numbers are in the robot's units."""

    task: str  # the instruction
    frames: np.ndarray  # uint8 [count, 3, height, width]: the present, and for inverse dynamics the chunk too
    state: np.ndarray  # [state_dim], at the present
    actions: np.ndarray | None  # [chunk, action_dim], for forward dynamics
    seed: tuple[int, ...]  # for numpy.random.default_rng


@dataclass(frozen=True)
class ChunkPrediction:
    """A prediction answers a request. It repeats the frames or actions that the request gave."""

    frames: np.ndarray  # uint8 [chunk, 3, height, width], which follow the present
    actions: np.ndarray  # [chunk, action_dim]


class WorldModel(Protocol):
    """A world model predicts chunks of video and actions for one robot. Building one reads no weights.

    It works on frames, each of which holds all cameras' pictures. A subclass inherits `compose` and `crop`,
    which put the pictures side by side.
    """

    modes: Collection[str]  # the prediction modes that it was trained in
    chunk: int  # the steps in one prediction
    cameras: Sequence[str]  # the cameras that it sees, in the order of `compose`
    view_size: tuple[int, int]  # the height and width at which it sees each camera
    reads_state: bool = True  # whether its predictions depend on the robot's state
    batch_size: int = 1  # the most requests that one call of `predict` should get

    def predict(
        self, policy: Any, mode: PredictionMode, requests: Sequence[ChunkRequest]
    ) -> list[ChunkPrediction]:
        """Answer each request. `policy` is the plug-in's own `Policy`, loaded for acting."""

    def compose(self, pictures: Sequence[np.ndarray]) -> np.ndarray:
        """Join each camera's uint8 [height, width, 3] into one frame, uint8 [3, height, width]."""
        views = [_resized(picture, self.view_size) for picture in pictures]
        return np.concatenate(views, axis=1).transpose(2, 0, 1)

    def crop(self, frame: np.ndarray, camera: str, size: tuple[int, int]) -> np.ndarray:
        """Cut one camera's picture out of a frame, and return it as uint8 [*size, 3]."""
        views = np.split(frame.transpose(1, 2, 0), len(self.cameras), axis=1)
        return _resized(views[self.cameras.index(camera)], size)


def _resized(picture: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    height, width = size
    return np.asarray(Image.fromarray(picture).resize((width, height), Image.Resampling.BILINEAR))
