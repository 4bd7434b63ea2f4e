"""Rectified flow over video and actions together: the training loss and the sampler."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from embodia.policies.cosmos3.model.generator import Clips

Predict = Callable[[Sequence[Clips]], list[tuple[Tensor, Tensor]]]

LOSS_WEIGHT = 10  # of the video and of the actions alike
_TIMESTEPS = 1000
_SAMPLING_SHIFT = 5


@dataclass(frozen=True)
class Noised:
    """Clean clips, with the noise that will be mixed into them."""

    clean: Clips
    video_noise: Tensor
    row_noise: Tensor  # zero past the action's width
    width: int

    def at(self, sigma: Tensor) -> Clips:
        """Clean frames and rows keep their data."""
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
    return shift * t / (1 + (shift - 1) * t)


def draw_sigma(rng: np.random.Generator, shift: float) -> float:
    u = rng.random()
    return _shifted(1 - u - 1.29 * (math.cos(math.pi * u / 2) ** 2 - 1 + u), shift)


def losses(predict: Predict, batch: Sequence[Noised], sigmas: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Each sample's video loss and action loss. As in NVIDIA's trainer, clean tokens count in the mean."""
    video_losses, action_losses = [], []
    velocities = predict([group.at(sigma) for group, sigma in zip(batch, sigmas, strict=True)])
    for group, (video, rows) in zip(batch, velocities, strict=True):
        clean = group.clean
        video_target = (group.video_noise - clean.video) * clean.noised_frames[:, None, :, None, None]
        row_target = (group.row_noise - clean.rows) * clean.noised_rows[..., None]
        row_error = (rows - row_target)[..., : group.width].flatten(1)
        video_losses.append((video - video_target).square().flatten(1).mean(1))
        action_losses.append(row_error.square().sum(1) / max(row_error.shape[1], 1))
    return torch.cat(video_losses), torch.cat(action_losses)


@torch.no_grad()
def sample(
    predict: Predict, start: Noised, steps: int, guidance: float, guide_above: int, no_text: Tensor | None
) -> Clips:
    """Denoises with UniPC. `no_text` is the reasoner's output for the empty prompt, which guidance needs."""
    from diffusers import UniPCMultistepScheduler

    scheduler = UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=1.0
    )
    times = np.linspace(float(np.float32(1 - 1 / _TIMESTEPS)), 0, steps + 1)[:-1]
    scheduler.set_timesteps(sigmas=_shifted(times, _SAMPLING_SHIFT))
    scheduler.set_begin_index(0)
    clips = start.at(torch.ones_like(start.clean.timestep))
    real_channels = torch.arange(clips.rows.shape[2], device=clips.rows.device) < start.width
    x = torch.cat([clips.video.flatten(1), clips.rows.flatten(1)], dim=1)
    for timestep in scheduler.timesteps.tolist():
        clips = replace(clips, timestep=torch.full_like(clips.timestep, timestep))
        branches = [clips]
        if guidance != 1 and timestep > guide_above and no_text is not None:
            branches.append(replace(clips, text=[no_text] * len(x)))
        velocity, *unguided = (
            torch.cat([video.flatten(1), (rows * real_channels).flatten(1)], dim=1)
            for video, rows in predict(branches)
        )
        if unguided:
            velocity = unguided[0] + guidance * (velocity - unguided[0])
        x = scheduler.step(velocity, timestep, x).prev_sample
        video, rows = x.split([clips.video[0].numel(), clips.rows[0].numel()], dim=1)
        clips = replace(clips, video=video.reshape(clips.video.shape), rows=rows.reshape(clips.rows.shape))
    return clips
