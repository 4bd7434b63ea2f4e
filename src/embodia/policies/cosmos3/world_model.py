"""A Cosmos3 policy asked for one chunk of video, of actions, or of both."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from embodia.errors import InputError
from embodia.platform import devices
from embodia.policies.cosmos3 import samples
from embodia.policies.cosmos3.policy import Cosmos3Policy
from embodia.policies.cosmos3.prompt import captions
from embodia.policies.cosmos3.samples import Sample
from embodia.policies.cosmos3.settings import Mode
from embodia.policies.cosmos3.vae import VideoDecoder, load_autoencoder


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
        self.adapter, self.mode, self._policy = policy.adapters[robot], mode, policy
        self._decoder = None
        if mode != "inverse_dynamics":
            self._decoder = VideoDecoder(load_autoencoder(policy.folder)).to(policy.device, policy.dtype)

    def __call__(self, questions: Sequence[Question]) -> list[Answer]:
        adapter, policy = self.adapter, self._policy
        canvases = torch.stack([adapter.canvas.pad(question.pictures) for question in questions])
        latents = policy.encode_canvases(adapter, devices.upload(canvases, policy.device))
        clips = policy.denoise([self.sample(*pair) for pair in zip(questions, latents, strict=True)])
        if not (clips.video.isfinite().all() and clips.rows.isfinite().all()):
            raise InputError("The policy predicts NaN or infinity. Give an earlier checkpoint of its run.")
        if self._decoder:
            videos = [adapter.canvas.complete(one).byte().cpu() for one in self._decoder(clips.video)]
        else:
            videos = [question.pictures for question in questions]
        return [
            Answer(video[1:], adapter.commands(rows, question.state))
            for video, rows, question in zip(videos, clips.rows.cpu().numpy(), questions, strict=True)
        ]

    def sample(self, question: Question, latents: Tensor) -> Sample:
        adapter, arch, rng = self.adapter, self._policy.arch, np.random.default_rng(question.seed)
        clean_frames, _, clean_rows = samples.conditioning(self.mode, adapter, rng)
        rows, idle = adapter.rows(question.state, question.actions, arch.action_dim)
        if self.mode == "policy":
            text = samples.acting_prompt(adapter, question.task)
        else:
            text = samples.prompt_text(adapter, self.mode, captions(question.task)[0], idle)
        noise = samples.draw_noise(adapter, arch.latent_channel, rows, rng)
        prompt = self._policy.tokenizer.encode(text)
        return Sample(adapter, prompt, rows, clean_frames, clean_rows, *noise, 1.0, latents=latents)
