"""This module trains the encoder of a tiny model's VAE for a few seconds, in place of real pretraining.

A random encoder keeps too little of where things are for a grasp. This one learns to give a smaller copy of
the picture: a latent's 48 channels are the colours of its 16x16 pixels, averaged down to 4x4.
"""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from embodia.policies.cosmos3.model.layout import FRAMES_PER_LATENT
from embodia.policies.cosmos3.model.vae import VideoEncoder

CLIPS = 512  # to train on
_CROP = 64  # pixels; the encoder is convolutional, so a larger canvas need not take longer
_POOLING = 4
_STEPS = 300
_LEARNING_RATE = 6e-3
_FRAMES_PER_STEP = 16  # beside one clip, which costs as much as they do
_CLIP_WEIGHT = 0.25  # the present frame matters most, as it is all that a policy sees
_LAST_IN_A_BRANCH = ("conv2.weight", "proj.weight")


def crops(clips: Iterable[Tensor]) -> list[Tensor]:
    """Cut from each uint8 [frames, 3, height, width] a random square of its first two latents' frames."""
    generator = torch.Generator().manual_seed(0)
    cropped = []
    for clip in clips:
        top, left = (
            int(torch.randint(max(side - _CROP, 0) + 1, (), generator=generator)) for side in clip.shape[2:]
        )
        cropped.append(clip[: 1 + FRAMES_PER_LATENT, :, top : top + _CROP, left : left + _CROP].clone())
    return cropped


@torch.enable_grad()
def train_encoder(autoencoder: Any, clips: Sequence[Tensor]) -> None:
    """Train the encoder on the `crops` of some clips. The decoder stays random."""
    student = copy.deepcopy(autoencoder)
    encoder = VideoEncoder(student).requires_grad_(True)
    encoder.speed_up_single_frames()
    for name, parameter in encoder.named_parameters():
        if name.endswith(_LAST_IN_A_BRANCH):  # so that each residual block starts as the identity
            torch.nn.init.zeros_(parameter)
    optimizer = torch.optim.Adam(encoder.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _LEARNING_RATE, total_steps=_STEPS)
    generator = torch.Generator().manual_seed(0)
    for _ in range(_STEPS):
        drawn = [
            clips[index] for index in torch.randint(len(clips), (_FRAMES_PER_STEP,), generator=generator)
        ]
        whole = drawn[0]
        frames = [clip[:1] for clip in drawn if clip.shape == whole.shape]  # robots may differ in canvas
        loss = _error(encoder, torch.stack(frames)) + _error(encoder, whole[None]) * _CLIP_WEIGHT
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    autoencoder.load_state_dict(student.state_dict())


def thumbnails(clips: Tensor) -> Tensor:
    """Return the latents that the encoder should give for uint8 [clips, 1 + 4n, 3, height, width].

    Each latent frame shows the last of the frames that it covers.
    """
    shown = clips[:, ::FRAMES_PER_LATENT] / 127.5 - 1
    pooled = F.avg_pool3d(shown, (1, _POOLING, _POOLING))
    return F.pixel_unshuffle(pooled, _POOLING).transpose(1, 2)


def _error(encoder: VideoEncoder, clips: Tensor) -> Tensor:
    return F.mse_loss(encoder.encode(clips), thumbnails(clips))
