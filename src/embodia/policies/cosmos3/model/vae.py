"""This module wraps diffusers' Wan2.2 VAE, which maps between video and latents.

The VAE is causal in time. It encodes 1 + 4n frames as 1 + n latent frames, and shrinks each side 16 times.
"""

from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from embodia.errors import InputError

PIXELS_PER_LATENT = 16


def load_autoencoder(folder: Path) -> Any:
    """Load the `AutoencoderKLWan` of a diffusers folder."""
    from diffusers import AutoencoderKLWan

    try:
        return AutoencoderKLWan.from_pretrained(folder / "vae", use_safetensors=True)
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"{folder / 'vae'} cannot be loaded ({error}). Download it again.") from error


class VideoEncoder(nn.Module):
    """This encoder takes a whole clip at once, where diffusers' takes four frames at a time.

    It takes over the modules of `vae`, whose own `encode` no longer works afterwards.
    """

    def __init__(self, vae: Any) -> None:
        super().__init__()
        self.patch_size = vae.config.patch_size or 1
        self.encoder = vae.encoder
        self.quant_conv = vae.quant_conv
        self.mean = _per_channel(vae.config.latents_mean)
        self.std = _per_channel(vae.config.latents_std)
        for module in self.encoder.modules():
            if getattr(module, "mode", None) == "downsample3d":
                module.register_forward_hook(_halve_time)
            if isinstance(module, nn.Conv3d):  # convolution kernels work with the channels last
                module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last_3d)
        self.requires_grad_(False).eval()

    def speed_up_single_frames(self) -> None:
        """Encode a lone frame with 2D convolutions, which take a third of the work and round differently."""
        for module in self.encoder.modules():
            if isinstance(module, nn.Conv3d):
                module.forward = partial(_convolve, module)  # type: ignore[method-assign]

    @torch.no_grad()
    def forward(self, canvas: Tensor) -> Tensor:
        """Encode without gradients."""
        return self.encode(canvas)

    def encode(self, canvas: Tensor) -> Tensor:
        """Encode uint8 [clips, 1 + 4n, 3, height, width] as the posterior's mean, normalised by channel.

        Returns [clips, channels, 1 + n, height / 16, width / 16].
        """
        from diffusers.models.autoencoders.autoencoder_kl_wan import patchify

        x = (canvas.transpose(1, 2) / 127.5 - 1).to(self.mean.dtype)
        posterior = self.quant_conv(self.encoder(patchify(x, self.patch_size)))  # means, then log variances
        return (posterior[:, : len(self.mean)] - self.mean) / self.std


class VideoDecoder(nn.Module):
    """This decoder turns normalised latents back into video. It takes over `vae`, and drops its encoder."""

    def __init__(self, vae: Any) -> None:
        super().__init__()
        vae.encoder = None
        self.vae = vae
        self.mean = _per_channel(vae.config.latents_mean)
        self.std = _per_channel(vae.config.latents_std)
        self.requires_grad_(False).eval()

    @torch.no_grad()
    def forward(self, latents: Tensor) -> Tensor:
        """Decode [clips, channels, 1 + n, height / 16, width / 16].

        Returns fp32 [clips, 1 + 4n, 3, height, width], in whole levels from 0 to 255.
        """
        video = self.vae.decode(latents.to(self.mean.dtype) * self.std + self.mean).sample
        return ((video.float() + 1) * 127.5).round().transpose(1, 2)


def _per_channel(values: list[float]) -> Tensor:
    """Return a buffer that broadcasts over [..., channels, frames, height, width]."""
    return nn.Buffer(torch.tensor(values).view(-1, 1, 1, 1))


def _convolve(module: Any, x: Tensor) -> Tensor:
    """Apply a causal convolution. For a lone frame, all but its kernel's last slice would meet padding."""
    if x.shape[2] > 1:
        return type(module).forward(module, x)
    padding = [side // 2 for side in module.kernel_size[1:]]
    return F.conv2d(x[:, :, 0], module.weight[:, :, -1], module.bias, module.stride[1:], padding)[:, :, None]


def _halve_time(module: Any, _: Any, x: Tensor) -> Tensor:
    """Downsample in time, a step that diffusers skips when it has no cache of earlier frames."""
    if x.shape[2] == 1:
        return x
    return torch.cat([x[:, :, :1], module.time_conv(x)], dim=2)
