"""This module holds the generator, the half of Cosmos3 that trains.

The generator is a diffusion transformer that predicts the velocity of noised video latents and actions. A
sample's tokens are its patches of video, followed by its rows: the state, if any, and then one action each.
In every layer, they attend to one another and to the keys and values that the reasoner gave for the prompt.

Modules have diffusers' names, so that checkpoints need no conversion. There, "gen" and "add" mark the
generator's weights, and "und" (for understanding) marks the reasoner.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from embodia.arithmetic import ceil_div
from embodia.platform.torch_compat import all_gather_with_gradient
from embodia.policies.cosmos3.model.architecture import Architecture
from embodia.policies.cosmos3.model.attention import Packing, attend, mark_dynamic, of_queries
from embodia.policies.cosmos3.model.layers import (
    MLP,
    DomainLinear,
    LoraLinear,
    TimeEmbedder,
    linear,
    norm,
    rotate,
)
from embodia.policies.cosmos3.model.layout import Clips, Layout, lay_out, local_tokens, whole_samples
from embodia.policies.cosmos3.model.patches import patchify, unpatchify

ACTION_HEADS = ("action_proj_in.", "action_proj_out.", "action_modality_embed")  # how their names start


class JointAttention(nn.Module):
    """This layer lets the generator's tokens attend to the prompt and to one another, with QK-norm."""

    def __init__(self, arch: Architecture, lora_rank: int | None) -> None:
        super().__init__()

        def projection(inputs: int, outputs: int) -> nn.Linear:
            return LoraLinear(inputs, outputs, lora_rank) if lora_rank else linear(inputs, outputs)

        self.head_dim = arch.head_dim
        self.sequence: ProcessGroup | None = None  # the ranks that split each sample's tokens
        self.add_q_proj = projection(arch.hidden_size, arch.query_size)
        self.add_k_proj = projection(arch.hidden_size, arch.key_size)
        self.add_v_proj = projection(arch.hidden_size, arch.key_size)
        self.to_add_out = projection(arch.query_size, arch.hidden_size)
        self.norm_added_q = norm(arch.head_dim, arch)
        self.norm_added_k = norm(arch.head_dim, arch)
        normalises_text_keys = arch.use_und_k_norm_for_gen and not arch.qk_norm_for_text
        self.k_norm_und_for_gen = norm(arch.head_dim, arch) if normalises_text_keys else nn.Identity()

    def forward(
        self, x: Tensor, rotation: Tensor, text: Tensor, text_rotation: Tensor, packing: Packing
    ) -> Tensor:
        """Return [queries, hidden_size]. `GeneratorBlock.forward` describes the arguments."""
        q = self.add_q_proj(of_queries(x, packing)).unflatten(-1, (-1, self.head_dim))
        k = self.add_k_proj(x).unflatten(-1, (-1, self.head_dim))
        v = self.add_v_proj(x).unflatten(-1, (-1, self.head_dim))
        q = rotate(self.norm_added_q(q), of_queries(rotation, packing))
        k = rotate(self.norm_added_k(k), rotation)
        if self.sequence is not None:  # with grouped queries, keys and values are the least that can travel
            k, v = all_gather_with_gradient(torch.stack([k, v], dim=1), self.sequence).unbind(1)
        text_keys = rotate(self.k_norm_und_for_gen(text[0]), text_rotation)
        attended = attend(q, torch.cat([text_keys, k]), torch.cat([text[1], v]), packing)
        return self.to_add_out(attended.flatten(1))


class GeneratorBlock(nn.Module):
    """This is one pre-norm transformer block. It has no adaLN: the timestep is added once, at the input."""

    def __init__(self, arch: Architecture, lora_rank: int | None) -> None:
        super().__init__()
        self.input_layernorm_moe_gen = norm(arch.hidden_size, arch)
        self.self_attn = JointAttention(arch, lora_rank)
        self.post_attention_layernorm_moe_gen = norm(arch.hidden_size, arch)
        self.mlp_moe_gen = MLP(arch)

    def forward(
        self, x: Tensor, rotation: Tensor, text: Tensor, text_rotation: Tensor, packing: Packing
    ) -> Tensor:
        """Transform the packed tokens of all samples.

        Args:
            x: [tokens, hidden_size], as is the result, which has only the packing's queries.
            rotation: the tokens' rotary embedding, [tokens, 2, head_dim / 2].
            text: the prompts' unrotated keys and their values, [2, text tokens, key_value_heads, head_dim].
            text_rotation: the prompts' rotary embedding, [text tokens, 2, head_dim / 2].
            packing: which tokens and which prompt belong to each sample.
        """
        attended = self.self_attn(self.input_layernorm_moe_gen(x), rotation, text, text_rotation, packing)
        x = of_queries(x, packing) + attended
        return x + self.mlp_moe_gen(self.post_attention_layernorm_moe_gen(x))


class Generator(nn.Module):
    """The generator embeds clips, runs its blocks over them, and reads their velocities out.

    If `lora_rank` is given, only the LoRA factors of the attention projections and the action heads train.
    """

    def __init__(self, arch: Architecture, lora_rank: int | None = None) -> None:
        super().__init__()
        self.arch = arch
        self.sequence: ProcessGroup | None = None  # the ranks that split each sample's tokens
        size = arch.hidden_size
        patch_size = arch.latent_channel * arch.latent_patch_size**2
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
        """Turn on sequence parallelism: each rank of `group` takes a piece of every sample's tokens."""
        for module in self.modules():
            if isinstance(module, Generator | JointAttention):
                module.sequence = group

    def lay_out(self, batch: Sequence[Clips], unread_frames: int = 0) -> Layout:
        """Return the layout of a batch. The first `unread_frames` will get no true velocity."""
        return lay_out(batch, self.arch, self.sequence, unread_frames)

    def forward(self, batch: Sequence[Clips], layout: Layout | None = None) -> list[tuple[Tensor, Tensor]]:
        """Return each group's velocities in fp32: one shaped like its video, and one like its rows.

        Conditioning tokens get zero. All groups go through the layers together, packed into one sequence.
        """
        ranks = self.sequence.size() if self.sequence else 1
        rotation, text, text_rotation, packing, last_packing = layout or self.lay_out(batch)
        x = torch.cat([local_tokens(self._embed(clips), clips, self.sequence) for clips in batch])
        for layer, keys_values in zip(self.layers, text, strict=True):
            inputs = (x, rotation, mark_dynamic(keys_values, 1), text_rotation)
            if last_packing and layer is self.layers[-1]:
                x = x.index_put((last_packing.query_tokens,), layer(*inputs, last_packing))
            else:
                x = layer(*inputs, packing)
        x = self.norm_moe_gen(x)

        # Every rank reads out the whole of every sample, from [ranks, local tokens, hidden_size].
        x = all_gather_with_gradient(x, self.sequence).view(ranks, *x.shape) if self.sequence else x[None]
        sizes = [len(clips.video) * ceil_div(clips.tokens(self.arch), ranks) for clips in batch]
        return [
            self._read_out(whole_samples(pieces, clips, self.arch), clips)
            for pieces, clips in zip(x.split(sizes, dim=1), batch, strict=True)
        ]

    def _embed(self, clips: Clips) -> Tensor:
        """Return [samples, tokens, hidden_size]. Only noised tokens get the timestep's embedding."""
        dtype = self.proj_in.weight.dtype
        video = self.proj_in(patchify(clips.video.to(dtype), self.arch.latent_patch_size))
        # A clip without rows still passes the heads, so that every rank has their gradients.
        rows = self.action_proj_in(clips.rows.to(dtype), clips.domain) + self.action_modality_embed
        time = self.time_embedder(clips.timestep * self.arch.timestep_scale).to(dtype)[:, None]
        video = video + (clips.noised_frames[..., None] * time)[:, :, None]
        return torch.cat([video.flatten(1, 2), rows + clips.row_mask * time], dim=1)

    def _read_out(self, tokens: Tensor, clips: Clips) -> tuple[Tensor, Tensor]:
        """Project [samples, tokens, hidden_size] to the velocities of the video and of the rows."""
        row_count = clips.rows.shape[1]
        video, rows = tokens.split([tokens.shape[1] - row_count, row_count], dim=1)
        video = unpatchify(self.proj_out(video), clips.video.shape, self.arch.latent_patch_size)
        rows = self.action_proj_out(rows, clips.domain)
        return video.float() * clips.video_mask, rows.float() * clips.row_mask
