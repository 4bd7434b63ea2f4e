"""This module gives samples their video latents on the device, from the cache or from the VAE."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import batched

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from embodia.platform import devices
from embodia.policies.cosmos3.latents import LatentCache
from embodia.policies.cosmos3.model.vae import VideoEncoder
from embodia.policies.cosmos3.transforms.samples import Sample
from embodia.policies.cosmos3.transforms.transform import Transform


def encode_canvases(vae: VideoEncoder, transform: Transform, canvases: Tensor) -> Tensor:
    """Encode uint8 [clips, frames, 3, height, width] as [clips, channels, *transform.latent_shape]."""
    latents = transform.crop(vae(canvases))
    # When acting there is only the present frame. The rest start as noise.
    future_frames = transform.latent_shape[0] - latents.shape[2]
    return F.pad(latents, (0, 0, 0, 0, 0, future_frames))


@dataclass(frozen=True)
class SampleEncoder:
    """This encoder passes samples through the VAE in batches of one embodiment, and fills the cache."""

    vae: VideoEncoder
    transforms: Sequence[Transform]
    channels: int  # of the latents
    device: torch.device
    dtype: torch.dtype
    cache: LatentCache | None = None

    def __call__(self, samples: Sequence[Sample], group: dist.ProcessGroup | None) -> dict[int, Tensor]:
        """Return each sample's latents, [channels, frames, height, width], by the sample's index.

        The ranks of a sequence-parallel `group` have the same samples, and take turns to encode them.
        """
        if group is None:
            return self._latents(dict(enumerate(samples)))
        ranks = group.size()
        latents = self._latents({index: samples[index] for index in range(group.rank(), len(samples), ranks)})
        for index, sample in enumerate(samples):
            buffer = torch.empty(
                (self.channels, *sample.transform.latent_shape), device=self.device, dtype=self.dtype
            )
            if index in latents:
                buffer.copy_(latents[index])
            latents[index] = buffer
            dist.broadcast(buffer, group=group, group_src=index % ranks)
        return latents

    def _latents(self, samples: Mapping[int, Sample]) -> dict[int, Tensor]:
        """Upload the latents that samples already have, and compute the rest."""
        latents = {
            index: devices.upload(sample.latents, self.device)
            for index, sample in samples.items()
            if sample.latents is not None
        }
        missing = [index for index in samples if index not in latents]
        for transform in self.transforms:
            of_robot = [index for index in missing if samples[index].transform is transform]
            for indices in batched(of_robot, transform.clips_per_vae_batch):
                encoded = self._encode_pictures(transform, [samples[index] for index in indices])
                latents.update(zip(indices, encoded, strict=True))
        return latents

    def _encode_pictures(self, transform: Transform, samples: Sequence[Sample]) -> Tensor:
        """Draw the samples' canvases on the device, encode them, and cache the latents."""
        canvases = [self._draw(sample) for sample in samples]
        latents = encode_canvases(self.vae, transform, torch.stack(canvases))
        for sample, sample_latents in zip(samples, latents, strict=True):
            if self.cache and sample.cache_path:
                self.cache.put(sample.cache_path, sample_latents)
        return latents

    def _draw(self, sample: Sample) -> Tensor:
        pictures = [devices.upload(frames, self.device) for frames in sample.pictures]
        return sample.transform.draw(pictures, sample.augmentation)
