"""A Cosmos3 policy asked for one chunk of video, of actions, or of both."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from embodia.errors import InputError
from embodia.platform import devices
from embodia.policies.cosmos3.model.vae import VideoDecoder, load_autoencoder
from embodia.policies.cosmos3.policy import Cosmos3Policy
from embodia.policies.cosmos3.settings import Mode
from embodia.policies.cosmos3.transforms import samples
from embodia.policies.cosmos3.transforms.prompt import captions
from embodia.policies.cosmos3.transforms.samples import Sample


@dataclass(frozen=True)
class Question:
    task: str
    pictures: Tensor  # uint8 [frames, 3, *content]: the present, and for inverse dynamics the chunk after it
    state: np.ndarray
    actions: np.ndarray | None  # for forward dynamics
    seed: tuple[int, ...]


@dataclass(frozen=True)
class Answer:
    pictures: Tensor  # uint8 [chunk, 3, *content], which follow the present
    actions: np.ndarray


class WorldModel:
    def __init__(self, policy: Cosmos3Policy, robot: int, mode: Mode) -> None:
        self.transform, self.mode, self._policy = policy.transforms[robot], mode, policy
        self._decoder = None
        if mode != "inverse_dynamics":
            self._decoder = VideoDecoder(load_autoencoder(policy.folder)).to(policy.device, policy.dtype)

    def __call__(self, questions: Sequence[Question]) -> list[Answer]:
        transform, policy = self.transform, self._policy
        canvases = torch.stack([transform.canvas.pad(question.pictures) for question in questions])
        latents = policy.encode_canvases(transform, devices.upload(canvases, policy.device))
        clips = policy.denoise([self.sample(*pair) for pair in zip(questions, latents, strict=True)])
        if not (clips.video.isfinite().all() and clips.rows.isfinite().all()):
            raise InputError("The policy predicts NaN or infinity. Give an earlier checkpoint of its run.")
        if self._decoder:
            videos = [transform.canvas.complete(one).byte().cpu() for one in self._decoder(clips.video)]
        else:
            videos = [question.pictures for question in questions]
        return [
            Answer(video[1:], transform.commands(rows, question.state))
            for video, rows, question in zip(videos, clips.rows.cpu().numpy(), questions, strict=True)
        ]

    def sample(self, question: Question, latents: Tensor) -> Sample:
        transform, arch, rng = self.transform, self._policy.arch, np.random.default_rng(question.seed)
        clean_frames, _, clean_rows = samples.conditioning(self.mode, transform, rng)
        rows, idle = transform.rows(question.state, question.actions, arch.action_dim)
        if self.mode == "policy":
            text = samples.acting_prompt(transform, question.task)
        else:
            text = samples.prompt_text(transform, self.mode, captions(question.task)[0], idle)
        noise = samples.draw_noise(transform, arch.latent_channel, rows, rng)
        prompt = self._policy.tokenizer.encode(text)
        return Sample(transform, prompt, rows, clean_frames, clean_rows, *noise, 1.0, latents=latents)
