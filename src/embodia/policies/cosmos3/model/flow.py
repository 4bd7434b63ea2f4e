"""This module holds the training loss and the sampler of rectified flow (Liu et al. 2022).

At the noise level sigma, the model sees `sigma * noise + (1 - sigma) * data`, and predicts the velocity
`noise - data`. A sample's video and actions share one sigma, and are denoised together.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from embodia.policies.cosmos3.model.generator import Clips

# A model maps groups of clips to each group's velocities: that of the video, and that of the rows.
Predict = Callable[[Sequence[Clips]], list[tuple[Tensor, Tensor]]]

LOSS_WEIGHT = 10  # of the video and of the actions alike
_TIMESTEPS = 1000  # the timestep at sigma 1
_MODE_SCALE = 1.29  # how strongly training favours the middle noise levels
_SAMPLING_SHIFT = 5


@dataclass(frozen=True)
class FlowPath:
    """A flow path is the straight line from clean clips, at sigma 0, to their noise, at sigma 1."""

    clean: Clips
    video_noise: Tensor  # shaped like `clean.video`
    row_noise: Tensor  # shaped like `clean.rows`, and zero past `action_width`
    action_width: int  # the channels of a row that hold an action; the rest are padding

    def at(self, sigma: Tensor) -> Clips:
        """Return the clips at the noise levels `sigma`, [samples]. Conditioning tokens keep their data."""
        clips = self.clean
        video_sigma = (sigma[:, None] * clips.noised_frames)[:, None, :, None, None]
        row_sigma = (sigma[:, None] * clips.noised_rows)[..., None]
        return replace(
            clips,
            video=video_sigma * self.video_noise + (1 - video_sigma) * clips.video,
            rows=row_sigma * self.row_noise + (1 - row_sigma) * clips.rows,
            timestep=sigma * _TIMESTEPS,
        )


def _shifted[T: (float, np.ndarray)](t: T, shift: float) -> T:
    """Move times from 0 to 1 towards more noise, as larger pictures need (Esser et al. 2024)."""
    return shift * t / (1 + (shift - 1) * t)


def draw_sigma(rng: np.random.Generator, shift: float) -> float:
    """Draw a noise level for training as NVIDIA does: by mode sampling (Esser et al. 2024), then shifted."""
    u = rng.random()
    t = 1 - u - _MODE_SCALE * (math.cos(math.pi * u / 2) ** 2 - 1 + u)
    return _shifted(t, shift)


def losses(predict: Predict, paths: Sequence[FlowPath], sigmas: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the mean squared error of the video's velocity and that of the actions', each [samples].

    Samples come in the order of `paths`. As in NVIDIA's trainer, conditioning tokens have no error, and still
    count in the mean.
    """
    video_losses = []
    action_losses = []
    velocities = predict([path.at(sigma) for path, sigma in zip(paths, sigmas, strict=True)])
    for path, (video_velocity, row_velocity) in zip(paths, velocities, strict=True):
        clean = path.clean
        video_target = (path.video_noise - clean.video) * clean.video_mask
        row_target = (path.row_noise - clean.rows) * clean.row_mask
        row_error = (row_velocity - row_target)[..., : path.action_width].flatten(1)
        video_losses.append((video_velocity - video_target).square().flatten(1).mean(1))
        action_losses.append(
            row_error.square().sum(1) / max(row_error.shape[1], 1)
        )  # video alone has no rows
    return torch.cat(video_losses), torch.cat(action_losses)


@torch.no_grad()
def sample(
    predict: Predict,
    path: FlowPath,
    steps: int,
    guidance: float,
    guide_above: int,
    empty_prompt: Tensor | None,
) -> Clips:
    """Denoise from the noisy end of `path` with the UniPC solver (Zhao et al. 2023).

    Classifier-free guidance applies at the timesteps above `guide_above`. It needs `empty_prompt`, which is
    the reasoner's output for a prompt without text.
    """
    scheduler = _scheduler(steps)
    clips = path.at(torch.ones_like(path.clean.timestep))
    is_action_channel = torch.arange(clips.rows.shape[2], device=clips.rows.device) < path.action_width
    x = _join(clips.video, clips.rows)
    for timestep in scheduler.timesteps.tolist():
        clips = replace(clips, timestep=torch.full_like(clips.timestep, timestep))
        branches = [clips]
        if guidance != 1 and timestep > guide_above and empty_prompt is not None:
            branches.append(replace(clips, text=[empty_prompt] * len(x)))
        velocity, *unprompted = (_join(video, rows * is_action_channel) for video, rows in predict(branches))
        if unprompted:
            velocity = unprompted[0] + guidance * (velocity - unprompted[0])
        x = scheduler.step(velocity, timestep, x).prev_sample
        clips = _split_into(clips, x)
    return clips


def _scheduler(steps: int) -> Any:
    """Return diffusers' UniPC with NVIDIA's noise levels, which makes it equal to NVIDIA's solver."""
    from diffusers import UniPCMultistepScheduler

    scheduler = UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=1.0
    )
    first_time = float(np.float32(1 - 1 / _TIMESTEPS))
    times = np.linspace(first_time, 0, steps + 1)[:-1]
    scheduler.set_timesteps(sigmas=_shifted(times, _SAMPLING_SHIFT))
    scheduler.set_begin_index(0)
    return scheduler


def _join(video: Tensor, rows: Tensor) -> Tensor:
    """Flatten the video and the rows into the solver's one tensor, [samples, values]."""
    return torch.cat([video.flatten(1), rows.flatten(1)], dim=1)


def _split_into(clips: Clips, x: Tensor) -> Clips:
    """Return `clips` with the video and the rows that `x` holds. This undoes `_join`."""
    video, rows = x.split([clips.video[0].numel(), clips.rows[0].numel()], dim=1)
    return replace(clips, video=video.reshape(clips.video.shape), rows=rows.reshape(clips.rows.shape))
