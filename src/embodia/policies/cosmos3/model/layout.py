"""This module lays samples out as one sequence of tokens, with their positions and their prompts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from embodia.arithmetic import ceil_div
from embodia.platform.devices import upload
from embodia.policies.cosmos3.model.architecture import Architecture
from embodia.policies.cosmos3.model.attention import Packing, mark_dynamic, pack, pack_last_tokens
from embodia.policies.cosmos3.model.layers import rotary, text_rotary

FRAMES_PER_LATENT = 4


@dataclass(frozen=True)
class Clips:
    """Clips are a group of samples that have one embodiment and one shape."""

    video: Tensor  # latents, [samples, channels, frames, height, width]
    rows: Tensor  # [samples, rows, action_dim]: the state, if any, then the actions
    noised_frames: Tensor  # bool [samples, frames]: false for a frame that is given as conditioning
    noised_rows: Tensor  # bool [samples, rows]
    timestep: Tensor  # [samples], from 0 to 1000
    text: Sequence[Tensor]  # the reasoner's output for each sample; samples with one prompt share a tensor
    fps: float
    domain: int  # which action heads to use
    state_row: bool  # whether the first row is the state
    hides_future: bool = False  # whether the rows and the first frame cannot attend to the later frames

    @property
    def video_mask(self) -> Tensor:
        """The noised frames, shaped to broadcast over `video`."""
        return self.noised_frames[:, None, :, None, None]

    @property
    def row_mask(self) -> Tensor:
        """The noised rows, shaped to broadcast over `rows`."""
        return self.noised_rows[..., None]

    def tokens(self, arch: Architecture, frames: int | None = None) -> int:
        """Count the tokens of one sample, or those of its rows and of so many `frames`."""
        patches = math.prod(ceil_div(side, arch.latent_patch_size) for side in self.video.shape[3:])
        return (self.video.shape[2] if frames is None else frames) * patches + self.rows.shape[1]


class Layout(NamedTuple):
    """A layout is what the generator's blocks take besides the tokens. No noise level changes it."""

    rotation: Tensor  # the tokens' rotary embedding
    text: Tensor  # the distinct prompts' keys and values, for every layer
    text_rotation: Tensor
    packing: Packing
    last_packing: Packing | None  # if the last block can leave out tokens whose velocity nobody reads


def lay_out(
    batch: Sequence[Clips], arch: Architecture, sequence: ProcessGroup | None, unread_frames: int
) -> Layout:
    """Build the layout of a batch. The ranks of `sequence` split each sample's tokens.

    The velocity of the first `unread_frames` frames is not needed. With any, all groups must have one shape.
    """
    positions = torch.cat([local_tokens(_positions(clips, arch), clips, sequence) for clips in batch])
    text, text_positions, prompts = _distinct_prompts([text for clips in batch for text in clips.text])
    text_rotation = mark_dynamic(text_rotary(upload(text_positions, text.device), arch), 0)
    group_of_sample = [clips for clips in batch for _ in clips.text]
    tokens = [clips.tokens(arch) for clips in group_of_sample]
    packing = pack(
        prompts,
        tokens,
        text.device,
        text.dtype,
        ranks=sequence.size() if sequence else 1,
        rank=sequence.rank() if sequence else 0,
        isolated=[clips.tokens(arch, frames=1) if clips.hides_future else 0 for clips in group_of_sample],
    )
    last_packing = None
    first = batch[0]
    if unread_frames and not (sequence or first.hides_future):  # those two change the order of the tokens
        count = first.tokens(arch, frames=first.video.shape[2] - unread_frames)
        last_packing = pack_last_tokens(prompts, tokens, count, text.device, text.dtype)
    return Layout(rotary(positions, arch), text, text_rotation, packing, last_packing)


def local_tokens(tokens: Tensor, clips: Clips, sequence: ProcessGroup | None) -> Tensor:
    """Pack this rank's piece of each sample, from [samples, tokens, size] to [local tokens, size]."""
    if clips.hides_future:  # the rows go before the first frame, as isolated tokens must lead their sample
        tokens = tokens.roll(clips.rows.shape[1], dims=1)
    if sequence:
        padding = -tokens.shape[1] % sequence.size()  # nothing attends to it
        tokens = F.pad(tokens, (0, 0, 0, padding)).chunk(sequence.size(), 1)[sequence.rank()]
    return tokens.flatten(0, 1)


def whole_samples(pieces: Tensor, clips: Clips, arch: Architecture) -> Tensor:
    """Undo `local_tokens`, from all ranks' [ranks, local tokens, size] to [samples, tokens, size]."""
    by_sample = pieces.unflatten(1, (len(clips.video), -1)).transpose(0, 1)
    tokens = by_sample.flatten(1, 2)[:, : clips.tokens(arch)]
    return tokens.roll(-clips.rows.shape[1], dims=1) if clips.hides_future else tokens


def _positions(clips: Clips, arch: Architecture) -> Tensor:
    """Return each token's position in time, y and x, as fp32 [samples, tokens, 3].

    Time counts latent frames at the model's base rate, and starts a margin after the sample's prompt.
    Rows lie at y = x = 0. The state lies at the first frame, and an action at the frame it leads to.
    """
    device = clips.video.device
    frames, height, width = clips.video.shape[2:]
    grid = (frames, ceil_div(height, arch.latent_patch_size), ceil_div(width, arch.latent_patch_size))
    t, y, x = torch.meshgrid([torch.arange(n, device=device).float() for n in grid], indexing="ij")
    first_step = 0 if clips.state_row else 1
    steps = torch.arange(clips.rows.shape[1], device=device) + first_step

    seconds = torch.cat([t.flatten() / (clips.fps / FRAMES_PER_LATENT), steps / clips.fps])
    margin = arch.unified_3d_mrope_temporal_modality_margin
    starts = torch.tensor([text.shape[2] + margin for text in clips.text])
    time = seconds * (arch.base_fps / FRAMES_PER_LATENT) + upload(starts, device)[:, None]
    space = F.pad(torch.stack([y.flatten(), x.flatten()], dim=1), (0, 0, 0, len(steps)))
    return torch.cat([time[..., None], space.expand(len(time), -1, -1)], dim=2)


def _distinct_prompts(texts: Sequence[Tensor]) -> tuple[Tensor, Tensor, list[range]]:
    """Lay the reasoner's outputs for the samples end to end, with each distinct prompt only once.

    Returns their keys and values, [layers, 2, text tokens, key_value_heads, head_dim], each token's position
    in its prompt, [text tokens], and the tokens of each sample's prompt.
    """
    distinct = {id(text): text for text in texts}
    lengths = [text.shape[2] for text in distinct.values()]
    ends = accumulate(lengths)
    spans = {key: range(end - length, end) for key, length, end in zip(distinct, lengths, ends, strict=True)}
    positions = torch.cat([torch.arange(length) for length in lengths])
    return torch.cat(list(distinct.values()), dim=2), positions, [spans[id(text)] for text in texts]
