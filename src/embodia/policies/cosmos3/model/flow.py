"""This module holds the training loss and the sampler of rectified flow (Liu et al. 2022).

At the noise level sigma, the model sees `sigma * noise + (1 - sigma) * data`, and predicts the velocity
`noise - data`. A sample's video and actions share one sigma, and are denoised together.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from embodia.platform.graphs import Graphs
from embodia.policies.cosmos3.model import unipc
from embodia.policies.cosmos3.model.generator import Generator
from embodia.policies.cosmos3.model.layout import Clips, Layout
from embodia.policies.cosmos3.model.real_time import guided_velocity

# A model maps groups of clips to each group's velocities: that of the video, and that of the rows.
Predict = Callable[[Sequence[Clips]], list[tuple[Tensor, Tensor]]]

LOSS_WEIGHT = 10  # of the video and of the actions alike
_MODE_SCALE = 1.29  # how strongly training favours the middle noise levels


@dataclass(frozen=True)
class FlowPath:
    """A flow path is the straight line from clean clips, at sigma 0, to their noise, at sigma 1."""

    clean: Clips
    video_noise: Tensor  # shaped like `clean.video`
    row_noise: Tensor  # shaped like `clean.rows`, and zero past `action_width`
    action_width: int  # the channels of a row that hold an action; the rest are padding
    # Guided real-time chunking pulls each row towards `clean.rows` by these weights, [samples, rows].
    row_weights: Tensor | None = None

    def at(self, sigma: Tensor) -> Clips:
        """Return the clips at the noise levels `sigma`, [samples]. Conditioning tokens keep their data."""
        clips = self.clean
        video_sigma = (sigma[:, None] * clips.noised_frames)[:, None, :, None, None]
        row_sigma = (sigma[:, None] * clips.noised_rows)[..., None]
        return replace(
            clips,
            video=video_sigma * self.video_noise + (1 - video_sigma) * clips.video,
            rows=row_sigma * self.row_noise + (1 - row_sigma) * clips.rows,
            timestep=sigma * unipc.TIMESTEPS,
        )


def draw_sigma(rng: np.random.Generator, shift: float) -> float:
    """Draw a noise level for training as NVIDIA does: by mode sampling (Esser et al. 2024), then shifted."""
    u = rng.random()
    t = 1 - u - _MODE_SCALE * (math.cos(math.pi * u / 2) ** 2 - 1 + u)
    return unipc.shifted(t, shift)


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
        row_values = max(row_error.shape[1], 1)  # video alone has no rows
        action_losses.append(row_error.square().sum(1) / row_values)
    return torch.cat(video_losses), torch.cat(action_losses)


@torch.no_grad()
def sample(
    generator: Generator,
    path: FlowPath,
    steps: int,
    guidance: float,
    guide_above: int,
    empty_prompt: Tensor | None,
    graphs: Graphs,
    rows_only: bool,
    takes_last_step: bool = True,
) -> Clips:
    """Denoise from the noisy end of `path`, without ever waiting for the device.

    Classifier-free guidance applies at the timesteps above `guide_above`. It needs `empty_prompt`, which is
    the reasoner's output for a prompt without text. `rows_only` says that the first frame is given and that
    the resulting video will not be read, which spares the last block some work. Without
    `takes_last_step`, the result is the input of that step, from which `last_step` goes on.
    """
    clips = path.at(torch.ones_like(path.clean.timestep))
    branches = [clips]
    if guidance != 1 and empty_prompt is not None:
        branches.append(replace(clips, text=[empty_prompt] * len(clips.text)))
    passes = []
    for number, step in enumerate(unipc.schedule(steps), start=1):
        unread_frames = clips.video.shape[2] if number == steps else 1
        branch_count = len(branches) if step.timestep > guide_above else 1
        passes.append(_Pass(branch_count, unread_frames if rows_only else 0))
    if not takes_last_step:
        passes[-1] = _SKIPPED
    layouts = {
        kind: generator.lay_out(branches[: kind.branches], kind.unread_frames)
        for kind in dict.fromkeys(passes)
        if kind != _SKIPPED
    }
    target = None
    if path.row_weights is not None:
        weights = path.row_weights[..., None].expand_as(clips.rows)
        target = (_join(clips.video, path.clean.rows), _join(torch.zeros_like(clips.video), weights))
    # A graph must be handed every tensor that it reads. The prompts are in the layouts.
    fields = vars(replace(clips, text=()))
    x = graphs.run(_denoise, generator, fields, passes, layouts, target, guidance, path.action_width)
    return _split_into(clips, x)


def last_step(
    generator: Generator, noisy: Clips, step: unipc.Step, guidance: float, empty_prompt: Tensor | None
) -> Tensor:
    """Return the rows that the sampler ends with, with gradients. `empty_prompt` turns guidance on.

    UniPC's last step is of first order, so it gives the clean sample that the model predicts.
    """
    branches = [replace(noisy, timestep=torch.full_like(noisy.timestep, step.timestep))]
    if empty_prompt is not None:
        branches.append(replace(branches[0], text=[empty_prompt] * len(noisy.text)))
    velocity = _with_guidance([rows for _, rows in generator(branches)], guidance)
    return noisy.rows - step.sigma * velocity


def _with_guidance(velocities: Sequence[Tensor], guidance: float) -> Tensor:
    """Combine the prompted velocity with the unprompted one, if that follows it."""
    prompted, *unprompted = velocities
    return unprompted[0] + guidance * (prompted - unprompted[0]) if unprompted else prompted


class _Pass(NamedTuple):
    """A pass is what one sampling step asks of the generator."""

    branches: int  # 2 with classifier-free guidance, and 1 without
    unread_frames: int  # so many of the first frames need no velocity


_SKIPPED = _Pass(branches=0, unread_frames=0)


def _denoise(
    generator: Generator,
    fields: dict[str, Any],
    passes: Sequence[_Pass],
    layouts: Mapping[_Pass, Layout],
    target: tuple[Tensor, Tensor] | None,
    guidance: float,
    action_width: int,
) -> Tensor:
    """Solve for the clips that have these `fields`. `target` has real-time chunking's values and weights."""
    clips = Clips(**fields)
    is_action_channel = torch.arange(clips.rows.shape[2], device=clips.rows.device) < action_width
    schedule = unipc.schedule(len(passes))
    pass_of = dict(zip(schedule, passes, strict=True))

    def predict(x: Tensor, step: unipc.Step) -> Tensor:
        noisy = replace(_split_into(clips, x), timestep=torch.full_like(clips.timestep, step.timestep))
        velocities = generator([noisy] * pass_of[step].branches, layouts[pass_of[step]])
        return _with_guidance(
            [_join(video, rows * is_action_channel) for video, rows in velocities], guidance
        )

    def velocity(x: Tensor, step: unipc.Step) -> Tensor:
        if pass_of[step] == _SKIPPED:
            return torch.zeros_like(x)  # a last step without velocity ends where it began
        if target is None:
            return predict(x, step)
        guided = guided_velocity(partial(predict, step=step), x, step.sigma, *target)
        # The correction also reaches what is given, which must stay as it is.
        parts = _split_into(clips, guided)
        return _join(parts.video * clips.video_mask, parts.rows * clips.row_mask * is_action_channel)

    return unipc.solve(velocity, _join(clips.video, clips.rows), schedule)


def _join(video: Tensor, rows: Tensor) -> Tensor:
    """Flatten the video and the rows into the solver's one tensor, [samples, values]."""
    return torch.cat([video.flatten(1), rows.flatten(1)], dim=1)


def _split_into(clips: Clips, x: Tensor) -> Clips:
    """Return `clips` with the video and the rows that `x` holds. This undoes `_join`."""
    video, rows = x.split([clips.video[0].numel(), clips.rows[0].numel()], dim=1)
    return replace(clips, video=video.reshape(clips.video.shape), rows=rows.reshape(clips.rows.shape))
