"""Windows become samples on the host, and samples are stacked into clips on the device."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from embodia.datasets.windows import Windows
from embodia.platform.devices import upload
from embodia.policies.augment import Augmentation
from embodia.policies.cosmos3.config import Mode
from embodia.policies.cosmos3.model.flow import Noised
from embodia.policies.cosmos3.model.generator import Clips
from embodia.policies.cosmos3.model.reasoner import Prompt
from embodia.policies.cosmos3.transforms.prompt import captions
from embodia.policies.cosmos3.transforms.transform import Transform

_CLEAN_FRAMES_OF_VIDEO = (0.7, 0.2, 0.1)  # the chances of 0, 1 and 2
_COUNTS_IDLE_ROWS = ("policy", "forward_dynamics")


@dataclass(frozen=True)
class Sample:
    transform: Transform
    prompt: Prompt
    rows: np.ndarray
    clean_frames: int
    clean_rows: int
    video_noise: np.ndarray
    row_noise: np.ndarray
    sigma: float
    pictures: Sequence[Tensor] = ()  # for each camera, unless the latents are known
    augmentation: Augmentation | None = None
    latents: Tensor | None = None
    cache_path: Path | None = None
    text: Tensor | None = None  # the reasoner's output


def conditioning(mode: Mode, transform: Transform, rng: np.random.Generator) -> tuple[int, int, int]:
    """How many latent frames are given clean, how many rows there are, and how many of those are clean."""
    frames, rows, state = transform.latent_shape[0], transform.row_count, int(transform.convention.state_row)
    if mode == "video":
        return min(int(rng.choice(3, p=_CLEAN_FRAMES_OF_VIDEO)), frames - 1), 0, 0
    given = {"policy": (1, state), "forward_dynamics": (1, rows), "inverse_dynamics": (frames, state)}[mode]
    return given[0], rows, given[1]


def prompt_text(transform: Transform, mode: Mode, caption: str, idle: int) -> str:
    return transform.prompt(caption, idle if mode in _COUNTS_IDLE_ROWS else None)


def acting_prompt(transform: Transform, task: str) -> str:
    return transform.prompt(captions(task)[0], 0 if transform.convention.counts_idle else None)


def possible_prompts(transform: Transform, windows: Windows, modes: Sequence[Mode]) -> Iterator[str]:
    """Every prompt that training on a data set, or acting in its tasks, can ask for. Some come twice."""
    for task in windows.dataset.tasks.values():
        for caption in captions(task):
            yield acting_prompt(transform, caption)
            for mode in modes:
                yield from (
                    prompt_text(transform, mode, caption, idle) for idle in range(transform.row_count + 1)
                )


def draw_noise(
    transform: Transform, latent_channels: int, rows: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """On the host, so that a sample's noise is the same on every device and in every batch."""
    row_noise = np.zeros_like(rows)
    row_noise[:, : transform.width] = rng.standard_normal((len(rows), transform.width), np.float32)
    return rng.standard_normal((latent_channels, *transform.latent_shape), np.float32), row_noise


def stack(samples: Sequence[Sample], device: torch.device) -> tuple[Noised, Tensor]:
    """Encoded samples of one shape, and their sigmas."""
    transform = samples[0].transform

    def field(name: str) -> Tensor:
        values = np.array([getattr(sample, name) for sample in samples], np.float32)
        return upload(torch.from_numpy(values), device)

    video = torch.stack([sample.latents for sample in samples if sample.latents is not None]).float()
    rows, sigma = field("rows"), field("sigma")
    clean = Clips(
        video=video,
        rows=rows,
        noised_frames=torch.arange(video.shape[2], device=device) >= field("clean_frames")[:, None],
        noised_rows=torch.arange(rows.shape[1], device=device) >= field("clean_rows")[:, None],
        timestep=torch.zeros_like(sigma),
        text=[sample.text for sample in samples if sample.text is not None],
        fps=transform.fps,
        domain=transform.convention.domain,
        state_row=transform.convention.state_row,
    )
    return Noised(clean, field("video_noise"), field("row_noise"), transform.width), sigma
