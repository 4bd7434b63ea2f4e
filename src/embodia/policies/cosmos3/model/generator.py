"""The half that trains: it predicts the velocity of noised video latents and action rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from embodia.platform.devices import upload
from embodia.platform.torch_compat import all_gather_with_gradient
from embodia.policies.cosmos3.model.architecture import Architecture
from embodia.policies.cosmos3.model.attention import Packing, attend, of_any_length, pack
from embodia.policies.cosmos3.model.layers import (
    MLP,
    DomainLinear,
    LoraLinear,
    TimeEmbedder,
    linear,
    norm,
    rotary,
    rotate,
    text_rotary,
)

FRAMES_PER_LATENT = 4
ACTION_HEADS = ("action_proj_in.", "action_proj_out.", "action_modality_embed")


@dataclass(frozen=True)
class Clips:
    """Samples of one embodiment, and so of one shape."""

    video: Tensor  # [samples, channels, frames, height, width]
    rows: Tensor  # [samples, rows, action_dim]: the state, if any, then the actions
    noised_frames: Tensor  # [samples, frames]
    noised_rows: Tensor  # [samples, rows]
    timestep: Tensor  # [samples], from 0 to 1000
    text: Sequence[Tensor]  # the reasoner's output for each sample; samples with one prompt share a tensor
    fps: float
    domain: int
    state_row: bool


class JointAttention(nn.Module):
    def __init__(self, arch: Architecture, lora_rank: int | None) -> None:
        super().__init__()

        def projection(inputs: int, outputs: int) -> nn.Linear:
            return LoraLinear(inputs, outputs, lora_rank) if lora_rank else linear(inputs, outputs)

        self.head_dim = arch.head_dim
        self.sequence: ProcessGroup | None = None
        self.add_q_proj = projection(arch.hidden_size, arch.query_size)
        self.add_k_proj = projection(arch.hidden_size, arch.key_size)
        self.add_v_proj = projection(arch.hidden_size, arch.key_size)
        self.to_add_out = projection(arch.query_size, arch.hidden_size)
        self.norm_added_q = norm(arch.head_dim, arch)
        self.norm_added_k = norm(arch.head_dim, arch)
        norms_text = arch.use_und_k_norm_for_gen and not arch.qk_norm_for_text
        self.k_norm_und_for_gen = norm(arch.head_dim, arch) if norms_text else nn.Identity()

    def forward(
        self, x: Tensor, rotation: Tensor, text: Tensor, text_rotation: Tensor, packing: Packing
    ) -> Tensor:
        projections = (self.add_q_proj, self.add_k_proj, self.add_v_proj)
        q, k, v = (proj(x).unflatten(-1, (-1, self.head_dim)) for proj in projections)
        q, k = rotate(self.norm_added_q(q), rotation), rotate(self.norm_added_k(k), rotation)
        if self.sequence is not None:  # with grouped queries, keys and values are the least that can travel
            k, v = all_gather_with_gradient(torch.stack([k, v], dim=1), self.sequence).unbind(1)
        text_keys = rotate(self.k_norm_und_for_gen(text[0]), text_rotation)
        return self.to_add_out(
            attend(q, torch.cat([text_keys, k]), torch.cat([text[1], v]), packing).flatten(1)
        )


class GeneratorBlock(nn.Module):
    def __init__(self, arch: Architecture, lora_rank: int | None) -> None:
        super().__init__()
        self.input_layernorm_moe_gen = norm(arch.hidden_size, arch)
        self.self_attn = JointAttention(arch, lora_rank)
        self.post_attention_layernorm_moe_gen = norm(arch.hidden_size, arch)
        self.mlp_moe_gen = MLP(arch)

    def forward(
        self, x: Tensor, rotation: Tensor, text: Tensor, text_rotation: Tensor, packing: Packing
    ) -> Tensor:
        x = x + self.self_attn(self.input_layernorm_moe_gen(x), rotation, text, text_rotation, packing)
        return x + self.mlp_moe_gen(self.post_attention_layernorm_moe_gen(x))


class Generator(nn.Module):
    def __init__(self, arch: Architecture, lora_rank: int | None = None) -> None:
        super().__init__()
        self.arch = arch
        self.sequence: ProcessGroup | None = None
        size, patch_size = arch.hidden_size, arch.latent_channel * arch.latent_patch_size**2
        self.proj_in = nn.Linear(patch_size, size)
        self.action_proj_in = DomainLinear(arch.action_dim, size, arch.num_embodiment_domains)
        self.action_modality_embed = nn.Parameter(torch.empty(size))
        self.time_embedder = TimeEmbedder(size)
        self.layers = nn.ModuleList(GeneratorBlock(arch, lora_rank) for _ in range(arch.num_hidden_layers))
        self.norm_moe_gen = norm(size, arch)
        self.proj_out = nn.Linear(size, patch_size)
        self.action_proj_out = DomainLinear(size, arch.action_dim, arch.num_embodiment_domains)
        if lora_rank:
            for name, parameter in self.named_parameters():
                parameter.requires_grad_(".lora_" in name or name.startswith(ACTION_HEADS))

    def split_sequences(self, group: ProcessGroup | None) -> None:
        """From now on, each rank of `group` takes a piece of every sample through the layers."""
        for module in self.modules():
            if isinstance(module, Generator | JointAttention):
                module.sequence = group

    def forward(self, batch: Sequence[Clips]) -> list[tuple[Tensor, Tensor]]:
        """The velocities of each group's video and rows. All groups go through the layers as one sequence."""
        embedded = [self._embed(clips) for clips in batch]
        x = torch.cat([self._own_piece(tokens) for tokens in embedded])
        rotation = rotary(torch.cat([self._own_piece(self._positions(clips)) for clips in batch]), self.arch)
        text, text_positions, places = _distinct_prompts([text for clips in batch for text in clips.text])
        text_rotation = of_any_length(text_rotary(upload(text_positions, x.device), self.arch), 0)
        shapes, ranks = [tokens.shape for tokens in embedded], self.sequence.size() if self.sequence else 1
        packing = pack(
            places, [n for samples, n, _ in shapes for _ in range(samples)], x.device, x.dtype, ranks
        )
        del embedded

        for layer, keys_values in zip(self.layers, text, strict=True):
            x = layer(x, rotation, of_any_length(keys_values, 1), text_rotation, packing)

        x = self.norm_moe_gen(x)
        x = all_gather_with_gradient(x, self.sequence).view(ranks, *x.shape) if self.sequence else x[None]
        pieces = x.split([samples * -(-n // ranks) for samples, n, _ in shapes], dim=1)
        return [
            self._read_out(y.unflatten(1, (samples, -1)).transpose(0, 1).flatten(1, 2)[:, :n], clips)
            for y, (samples, n, _), clips in zip(pieces, shapes, batch, strict=True)
        ]

    def _own_piece(self, tokens: Tensor) -> Tensor:
        """[samples, tokens, ...] to this rank's [tokens, ...]. Nothing attends to the padding."""
        if self.sequence:
            ranks = self.sequence.size()
            tokens = F.pad(tokens, (0, 0, 0, -tokens.shape[1] % ranks)).chunk(ranks, 1)[self.sequence.rank()]
        return tokens.flatten(0, 1)

    def _embed(self, clips: Clips) -> Tensor:
        dtype = self.proj_in.weight.dtype
        video = self.proj_in(_patchify(clips.video.to(dtype), self.arch.latent_patch_size))
        # A clip without rows still passes the heads, so that every rank has their gradients.
        rows = self.action_proj_in(clips.rows.to(dtype), clips.domain) + self.action_modality_embed
        time = self.time_embedder(clips.timestep * self.arch.timestep_scale).to(dtype)[:, None]
        video = video + (clips.noised_frames[..., None] * time)[:, :, None]
        return torch.cat([video.flatten(1, 2), rows + clips.noised_rows[..., None] * time], dim=1)

    def _positions(self, clips: Clips) -> Tensor:
        """[samples, tokens, 3]. Time runs at the model's base rate, from a margin after the prompt."""
        arch, device = self.arch, clips.video.device
        frames, height, width = clips.video.shape[2:]
        sizes = (frames, -(-height // arch.latent_patch_size), -(-width // arch.latent_patch_size))
        t, y, x = torch.meshgrid([torch.arange(n, device=device).float() for n in sizes], indexing="ij")
        steps = torch.arange(clips.rows.shape[1], device=device) + (not clips.state_row)
        seconds = torch.cat([t.flatten() / (clips.fps / FRAMES_PER_LATENT), steps / clips.fps])
        space = F.pad(torch.stack([y.flatten(), x.flatten()], dim=1), (0, 0, 0, len(steps)))
        starts = torch.tensor(
            [text.shape[2] + arch.unified_3d_mrope_temporal_modality_margin for text in clips.text]
        )
        time = seconds * (arch.base_fps / FRAMES_PER_LATENT) + upload(starts, device)[:, None]
        return torch.cat([time[..., None], space.expand(len(time), -1, -1)], dim=2)

    def _read_out(self, y: Tensor, clips: Clips) -> tuple[Tensor, Tensor]:
        video, rows = y.split([y.shape[1] - clips.rows.shape[1], clips.rows.shape[1]], dim=1)
        video = _unpatchify(self.proj_out(video), clips.video.shape, self.arch.latent_patch_size)
        rows = self.action_proj_out(rows, clips.domain)
        return video.float() * clips.noised_frames[:, None, :, None, None], rows.float() * clips.noised_rows[
            ..., None
        ]


def _distinct_prompts(texts: Sequence[Tensor]) -> tuple[Tensor, Tensor, list[range]]:
    """The distinct ones end to end, each token's position in its prompt, and where each sample's lies."""
    distinct = {id(text): text for text in texts}
    lengths = [text.shape[2] for text in distinct.values()]
    ends = accumulate(lengths)
    places = {key: range(end - length, end) for key, length, end in zip(distinct, lengths, ends, strict=True)}
    positions = torch.cat([torch.arange(length) for length in lengths])
    return torch.cat(list(distinct.values()), dim=2), positions, [places[id(text)] for text in texts]


def _patchify(video: Tensor, p: int) -> Tensor:
    """[samples, channels, frames, height, width] to [samples, frames, patches, p * p * channels]."""
    video = F.pad(video, (0, -video.shape[4] % p, 0, -video.shape[3] % p))
    b, c, t, h, w = video.shape
    return (
        video.reshape(b, c, t, h // p, p, w // p, p).permute(0, 2, 3, 5, 4, 6, 1).reshape(b, t, -1, p * p * c)
    )


def _unpatchify(patches: Tensor, shape: torch.Size, p: int) -> Tensor:
    b, c, t, h, w = shape
    grid = patches.reshape(b, t, -(-h // p), -(-w // p), p, p, c).permute(0, 6, 1, 2, 4, 3, 5)
    return grid.flatten(5, 6).flatten(3, 4)[..., :h, :w]
