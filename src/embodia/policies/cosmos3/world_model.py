"""This module asks a Cosmos3 policy for one chunk of video, of actions, or of both."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from embodia.errors import InputError
from embodia.platform import devices
from embodia.policies import ChunkPrediction, ChunkRequest, PredictionMode, Robot, WorldModel
from embodia.policies.captions import captions
from embodia.policies.cosmos3.config import Cosmos3Config
from embodia.policies.cosmos3.encoding import encode_canvases
from embodia.policies.cosmos3.model.vae import VideoDecoder, load_autoencoder
from embodia.policies.cosmos3.policy import Cosmos3Policy
from embodia.policies.cosmos3.transforms import samples
from embodia.policies.cosmos3.transforms.samples import Sample
from embodia.policies.cosmos3.transforms.transform import Transform


class Cosmos3WorldModel(WorldModel):
    """This world model's frames are the canvas that Cosmos3 sees, without its padding."""

    def __init__(self, settings: Cosmos3Config, robot: Robot) -> None:
        self.transform = Transform(robot, settings.chunk)
        self.modes = tuple(settings.modes)
        self.chunk = settings.chunk
        self.cameras = self.transform.config.cameras
        self.view_size = self.transform.config.view_size
        self.reads_state = self.transform.config.reads_state
        self.batch_size = self.transform.clips_per_vae_batch
        self._decoder: VideoDecoder | None = None

    def compose(self, pictures: Sequence[np.ndarray]) -> np.ndarray:
        height, width = self.transform.canvas.content
        canvas = self.transform.draw([torch.tensor(picture)[None] for picture in pictures])
        return canvas[0, :, :height, :width].numpy()

    def crop(self, frame: np.ndarray, camera: str, size: tuple[int, int]) -> np.ndarray:
        view = self.transform.canvas.cut(torch.tensor(frame)[None], self.cameras.index(camera), size)
        return view[0].numpy()

    def predict(
        self, policy: Cosmos3Policy, mode: PredictionMode, requests: Sequence[ChunkRequest]
    ) -> list[ChunkPrediction]:
        transform = self.transform
        canvases = torch.stack([transform.canvas.pad(torch.tensor(request.frames)) for request in requests])
        latents = encode_canvases(policy.vae, transform, devices.upload(canvases, policy.device))
        clips = policy.denoise(
            [self.sample(policy, mode, *pair) for pair in zip(requests, latents, strict=True)]
        )
        if not (clips.video.isfinite().all() and clips.rows.isfinite().all()):
            raise InputError("The policy predicts NaN or infinity. Give an earlier checkpoint of its run.")
        if mode == "inverse_dynamics":
            videos = [request.frames for request in requests]
        else:
            videos = self._decode(policy, clips.video)
        return [
            ChunkPrediction(video[1:], transform.commands(rows, request.state))
            for video, rows, request in zip(videos, clips.rows.cpu().numpy(), requests, strict=True)
        ]

    def sample(
        self, policy: Cosmos3Policy, mode: PredictionMode, request: ChunkRequest, latents: Tensor
    ) -> Sample:
        """Build the sample to denoise: what `mode` is given stays clean, and the rest starts as noise."""
        transform = self.transform
        rng = np.random.default_rng(request.seed)
        rows, idle = transform.rows(request.state, request.actions, policy.arch.action_dim)
        if mode == "policy":
            text = samples.acting_prompt(transform, request.task)
        else:
            text = samples.prompt_text(transform, mode, captions(request.task)[0], idle)
        prompt = policy.tokenizer.encode(text)
        channels = policy.arch.latent_channel
        sample = samples.pure_noise(transform, policy.settings, mode, prompt, rows, channels, rng)
        return replace(sample, latents=latents)

    def _decode(self, policy: Cosmos3Policy, latents: Tensor) -> list[np.ndarray]:
        """Decode each clip's latents to uint8 [frames, 3, height, width]. The decoder loads on first use."""
        if self._decoder is None:
            self._decoder = VideoDecoder(load_autoencoder(policy.folder)).to(policy.device, policy.dtype)
        return [
            self.transform.canvas.complete(video).byte().cpu().numpy() for video in self._decoder(latents)
        ]
