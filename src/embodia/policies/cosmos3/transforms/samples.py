"""This module defines a sample, which is made on the host, and stacks samples into clips on the device."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from embodia.datasets.windows import Window, Windows
from embodia.platform.devices import upload
from embodia.policies.augment import Augmentation
from embodia.policies.captions import captions
from embodia.policies.cosmos3.config import Cosmos3Config, Mode
from embodia.policies.cosmos3.model.architecture import Architecture
from embodia.policies.cosmos3.model.flow import FlowPath, draw_sigma
from embodia.policies.cosmos3.model.layout import Clips
from embodia.policies.cosmos3.model.reasoner import Prompt
from embodia.policies.cosmos3.transforms.canvas import tier_of
from embodia.policies.cosmos3.transforms.prompt import Tokenizer
from embodia.policies.cosmos3.transforms.transform import Transform

_CLEAN_FRAME_CHANCES = (0.7, 0.2, 0.1)  # of 0, 1 and 2 clean frames, in the mode "video"
_MODES_THAT_COUNT_IDLE_ROWS = ("policy", "forward_dynamics")


@dataclass(frozen=True)
class Sample:
    """A sample is one clip to train on or to denoise, with all its random draws.

    It starts with `pictures`, or with cached `latents`. Encoding gives it `latents` and `text` on the device.
    """

    transform: Transform
    prompt: Prompt
    rows: np.ndarray  # normalised, [rows, action_dim]: the state, if any, then the actions
    clean_frames: int  # so many of the first latent frames are conditioning, and get no noise
    clean_rows: int  # and so many of the first rows
    video_noise: np.ndarray  # shaped like `latents`, or like its first frame for action-only sampling
    row_noise: np.ndarray  # shaped like `rows`
    sigma: float  # the noise level
    hides_future: bool = False  # whether the rows and the first frame cannot attend to the later frames
    row_weights: np.ndarray | None = None  # [rows]: how firmly real-time chunking pulls towards `rows`
    pictures: Sequence[Tensor] = ()  # each camera's uint8 [frames, height, width, 3]
    augmentation: Augmentation | None = None
    latents: Tensor | None = None  # [channels, frames, height, width]
    cache_path: Path | None = None  # where to write the latents, once they are known
    text: Tensor | None = None  # the reasoner's output


class Conditioning(NamedTuple):
    """A conditioning says which of a sample's tokens are given to the model, free of noise."""

    clean_frames: int
    row_count: int  # the rows that the sample has at all
    clean_rows: int


def draw_mode(weights: Mapping[Mode, float], rng: np.random.Generator) -> Mode:
    """Choose a mode at random, in proportion to its weight."""
    ends = np.cumsum(list(weights.values()))
    return list(weights)[np.searchsorted(ends, rng.random() * ends[-1])]


def conditioning(mode: Mode, transform: Transform, rng: np.random.Generator) -> Conditioning:
    """Return what the model is given in a mode. Only the mode "video" draws from `rng`."""
    frames = transform.latent_shape[0]
    rows = transform.row_count
    match mode:
        case "policy":
            return Conditioning(clean_frames=1, row_count=rows, clean_rows=transform.state_rows)
        case "forward_dynamics":
            return Conditioning(clean_frames=1, row_count=rows, clean_rows=rows)
        case "inverse_dynamics":
            return Conditioning(clean_frames=frames, row_count=rows, clean_rows=transform.state_rows)
        case "video":
            drawn = int(rng.choice(len(_CLEAN_FRAME_CHANCES), p=_CLEAN_FRAME_CHANCES))
            return Conditioning(clean_frames=min(drawn, frames - 1), row_count=0, clean_rows=0)


def prompt_text(transform: Transform, mode: Mode, caption: str, idle: int) -> str:
    """Return the prompt to train with, which gives the number of `idle` rows only in some modes."""
    return transform.prompt(caption, idle if mode in _MODES_THAT_COUNT_IDLE_ROWS else None)


def acting_prompt(transform: Transform, task: str) -> str:
    """Return the prompt to act with. It has the task's first wording, and asks for no idle rows."""
    return transform.prompt(captions(task)[0], 0 if transform.config.counts_idle else None)


def possible_prompts(transform: Transform, windows: Windows, modes: Sequence[Mode]) -> Iterator[str]:
    """Yield every prompt that training on a data set, or acting in its tasks, can need. Some come twice."""
    for task in windows.texts:
        for caption in captions(task):
            yield acting_prompt(transform, caption)
            for mode in modes:
                for idle in range(transform.row_count + 1):
                    yield prompt_text(transform, mode, caption, idle)


def draw_noise(
    transform: Transform,
    latent_channels: int,
    rows: np.ndarray,
    rng: np.random.Generator,
    frames: int | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Draw the noise of a sample's video and that of its `rows`, whose padding channels get none.

    It is drawn on the host, so that a sample's noise is the same on every device and in every batch. The
    rows come first, so that their noise does not depend on the number of latent `frames`, by default all.
    """
    row_noise = np.zeros_like(rows)
    row_noise[:, : transform.width] = rng.standard_normal((len(rows), transform.width), np.float32)
    all_frames, height, width = transform.latent_shape
    video_noise = rng.standard_normal((latent_channels, frames or all_frames, height, width), np.float32)
    return video_noise, row_noise


def training_sample(
    transform: Transform,
    window: Window,
    settings: Cosmos3Config,
    arch: Architecture,
    tokenizer: Tokenizer,
    rng: np.random.Generator,
) -> Sample:
    """Return a sample to train on, with a random mode, caption and noise. It still needs its pictures."""
    mode = draw_mode(settings.modes, rng)
    given = conditioning(mode, transform, rng)
    rows, idle = transform.rows(window.states[-1], window.actions, arch.action_dim)
    rows = rows[: given.row_count]
    wordings = captions(window.task)
    drops_prompt = rng.random() < settings.prompt_dropout  # for classifier-free guidance
    caption = "" if drops_prompt else wordings[rng.integers(len(wordings))]
    video_noise, row_noise = draw_noise(transform, arch.latent_channel, rows, rng)
    delay = 0
    if settings.max_delay and mode == "policy":  # trained real-time chunking gives the first actions clean
        delay = int(rng.integers(settings.max_delay + 1))
    return Sample(
        transform=transform,
        prompt=tokenizer.encode(prompt_text(transform, mode, caption, idle)),
        rows=rows,
        clean_frames=given.clean_frames,
        clean_rows=given.clean_rows + delay,
        video_noise=video_noise,
        row_noise=row_noise,
        sigma=draw_sigma(rng, tier_of(transform.canvas.size).noise_shift),
        hides_future=settings.hides_future(mode),
    )


def pure_noise(
    transform: Transform,
    settings: Cosmos3Config,
    mode: Mode,
    prompt: Prompt,
    rows: np.ndarray,
    latent_channels: int,
    rng: np.random.Generator,
    frames: int | None = None,
) -> Sample:
    """Return a sample to denoise, in which all that `mode` predicts is noise. It still needs its pictures."""
    given = conditioning(mode, transform, rng)
    video_noise, row_noise = draw_noise(transform, latent_channels, rows, rng, frames)
    return Sample(
        transform=transform,
        prompt=prompt,
        rows=rows,
        clean_frames=given.clean_frames,
        clean_rows=given.clean_rows,
        video_noise=video_noise,
        row_noise=row_noise,
        sigma=1.0,
        hides_future=settings.hides_future(mode),
    )


def stack(samples: Sequence[Sample], device: torch.device) -> tuple[FlowPath, Tensor]:
    """Stack encoded samples of one shape on `device`. Also return their noise levels, [samples]."""
    transform = samples[0].transform

    def stacked(field: str) -> Tensor:
        values = np.array([getattr(sample, field) for sample in samples], np.float32)
        return upload(torch.from_numpy(values), device)

    video_noise = stacked("video_noise")
    frames = video_noise.shape[2]
    latents = [sample.latents[:, :frames] for sample in samples if sample.latents is not None]
    video = torch.stack(latents).float()
    rows = stacked("rows")
    sigma = stacked("sigma")
    clean = Clips(
        video=video,
        rows=rows,
        noised_frames=torch.arange(frames, device=device) >= stacked("clean_frames")[:, None],
        noised_rows=torch.arange(rows.shape[1], device=device) >= stacked("clean_rows")[:, None],
        timestep=torch.zeros_like(sigma),
        text=[sample.text for sample in samples if sample.text is not None],
        fps=transform.fps,
        domain=transform.config.domain,
        state_row=transform.config.state_row,
        hides_future=samples[0].hides_future and frames > 1,
    )
    path = FlowPath(clean, video_noise, stacked("row_noise"), transform.width, _row_weights(samples, device))
    return path, sigma


def _row_weights(samples: Sequence[Sample], device: torch.device) -> Tensor | None:
    """Stack the weights of guided real-time chunking, or return None if no sample has any."""
    if all(sample.row_weights is None for sample in samples):
        return None
    unguided = np.zeros(len(samples[0].rows), np.float32)
    weights = [unguided if sample.row_weights is None else sample.row_weights for sample in samples]
    return upload(torch.from_numpy(np.stack(weights)), device)
