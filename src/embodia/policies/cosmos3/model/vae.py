"""diffusers' Wan VAE: its encoder, run on a whole clip at once, and its decoder."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from embodia.errors import InputError

PIXELS_PER_LATENT = 16


def load_autoencoder(folder: Path) -> Any:
    from diffusers import AutoencoderKLWan

    try:
        return AutoencoderKLWan.from_pretrained(folder / "vae", use_safetensors=True)
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"{folder / 'vae'} cannot be loaded ({error}). Download it again.") from error


class VideoEncoder(nn.Module):
    """It takes over `vae`, whose own `encode` no longer works afterwards."""

    def __init__(self, vae: Any) -> None:
        super().__init__()
        self.patch_size = vae.config.patch_size or 1
        self.encoder, self.quant_conv = vae.encoder, vae.quant_conv
        self.mean = nn.Buffer(torch.tensor(vae.config.latents_mean).view(-1, 1, 1, 1))
        self.std = nn.Buffer(torch.tensor(vae.config.latents_std).view(-1, 1, 1, 1))
        for module in self.encoder.modules():
            if getattr(module, "mode", None) == "downsample3d":
                module.register_forward_hook(_halve_time)
            if isinstance(module, nn.Conv3d):  # the layout that convolution kernels work in
                module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last_3d)
        self.requires_grad_(False).eval()

    @torch.no_grad()
    def forward(self, canvas: Tensor) -> Tensor:
        """Normalised latents [clips, channels, 1 + n, ...] of uint8 [clips, 1 + 4n, 3, height, width]."""
        from diffusers.models.autoencoders.autoencoder_kl_wan import patchify

        x = (canvas.transpose(1, 2) / 127.5 - 1).to(self.mean.dtype)
        posterior = self.quant_conv(self.encoder(patchify(x, self.patch_size)))
        return (posterior[:, : len(self.mean)] - self.mean) / self.std


class VideoDecoder(nn.Module):
    """It takes over `vae`, and drops its encoder."""

    def __init__(self, vae: Any) -> None:
        super().__init__()
        self.vae, vae.encoder = vae, None
        self.mean = nn.Buffer(torch.tensor(vae.config.latents_mean).view(-1, 1, 1, 1))
        self.std = nn.Buffer(torch.tensor(vae.config.latents_std).view(-1, 1, 1, 1))
        self.requires_grad_(False).eval()

    @torch.no_grad()
    def forward(self, latents: Tensor) -> Tensor:
        """[clips, 1 + 4n, 3, height, width], in whole levels from 0 to 255."""
        video = self.vae.decode(latents.to(self.mean.dtype) * self.std + self.mean).sample
        return ((video.float() + 1) * 127.5).round().transpose(1, 2)


def _halve_time(module: Any, _: Any, x: Tensor) -> Tensor:
    """diffusers feeds four frames at a time with a cache, and skips this step when it has none."""
    return x if x.shape[2] == 1 else torch.cat([x[:, :, :1], module.time_conv(x)], dim=2)
