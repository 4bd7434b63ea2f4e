"""This module holds RDT's network, whose tensors have the names that its authors gave them.

A chunk's noisy actions follow three tokens: the noise level, the control rate and the state. The blocks
attend in turn to the instruction and to the pictures.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from diffusers.models.embeddings import get_timestep_embedding
from torch import Tensor, nn

from embodia.policies import Unit
from embodia.policies.rdt.architecture import LEADING_TOKENS, SLOTS, Architecture

_NORM_EPSILON = 1e-6
_SINUSOIDS = 256  # that embed a noise level or a rate


class Conditions(NamedTuple):
    """These are what the model is told of a batch."""

    text: Tensor  # the text encoder's features, [batch, tokens, width]
    text_mask: Tensor  # bool [batch, tokens], which is false for padding
    pictures: Tensor  # the vision encoder's features, [batch, history * cameras * patches, width]
    state: Tensor  # float32 [batch, 128]
    slot_mask: Tensor  # float32 [batch, 128], which is 1 for the robot's slots
    rate: Tensor  # in Hz, [batch]


@dataclass
class KeyValueCache:
    """This cache keeps one block's view of its condition, which is the same in every sampling step."""

    keys_and_values: tuple[Tensor, Tensor] | None = None


class DeviationNorm(nn.Module):
    """This norm divides by the sample standard deviation, and does not centre.

    It is what timm 1.0.3 called `RmsNorm`, and what the published weights were trained with.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))

    def forward(self, x: Tensor) -> Tensor:
        return x * (x.var(dim=-1, keepdim=True) + _NORM_EPSILON).rsqrt() * self.weight


class FeedForward(nn.Module):
    """This network has one hidden layer, which is as wide as its input."""

    def __init__(self, size: int, out_size: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(size, size)
        self.fc2 = nn.Linear(size, out_size)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(F.gelu(self.fc1(x), approximate="tanh"))


class ScalarEmbedding(nn.Module):
    """This module turns numbers, [batch], into tokens, [batch, 1, size]."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(_SINUSOIDS, size), nn.SiLU(), nn.Linear(size, size))

    def forward(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        sinusoids = get_timestep_embedding(values, _SINUSOIDS, flip_sin_to_cos=True, downscale_freq_shift=0)
        return self.mlp(sinusoids.to(dtype))[:, None]


class _Attention(nn.Module):
    """This base holds what both kinds of attention share. Queries and keys are normed head by head."""

    def __init__(self, size: int, heads: int) -> None:
        super().__init__()
        self.head_size = size // heads
        self.q_norm = DeviationNorm(self.head_size)
        self.k_norm = DeviationNorm(self.head_size)
        self.proj = nn.Linear(size, size)

    def _heads(self, x: Tensor) -> Tensor:
        """Turn [batch, tokens, heads * head_size] into [batch, heads, tokens, head_size]."""
        return x.unflatten(-1, (-1, self.head_size)).transpose(1, 2)

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        mixed = F.scaled_dot_product_attention(self.q_norm(queries), keys, values, mask)
        return self.proj(mixed.transpose(1, 2).flatten(2))


class SelfAttention(_Attention):
    """In this attention, each of a chunk's tokens sees all the others."""

    def __init__(self, size: int, heads: int) -> None:
        super().__init__(size, heads)
        self.qkv = nn.Linear(size, 3 * size)

    def forward(self, x: Tensor) -> Tensor:
        queries, keys, values = self._heads(self.qkv(x)).chunk(3, dim=1)
        return self._attend(queries, self.k_norm(keys), values, None)


class CrossAttention(_Attention):
    """In this attention, a chunk's tokens see those of the instruction or of the pictures."""

    def __init__(self, size: int, heads: int) -> None:
        super().__init__(size, heads)
        self.q = nn.Linear(size, size)
        self.kv = nn.Linear(size, 2 * size)

    def forward(
        self, x: Tensor, condition: Tensor | None, mask: Tensor | None, cache: KeyValueCache | None
    ) -> Tensor:
        if cache is not None and cache.keys_and_values is not None:
            keys, values = cache.keys_and_values
        else:
            keys, values = self._heads(self.kv(condition)).chunk(2, dim=1)
            keys = self.k_norm(keys)
            if cache is not None:
                cache.keys_and_values = keys, values
        return self._attend(self._heads(self.q(x)), keys, values, mask)


class Block(nn.Module):
    """A block attends to itself and to one condition. Without a filled cache, it needs that condition."""

    def __init__(self, size: int, heads: int) -> None:
        super().__init__()
        self.norm1 = DeviationNorm(size)
        self.attn = SelfAttention(size, heads)
        self.norm2 = DeviationNorm(size)
        self.cross_attn = CrossAttention(size, heads)
        self.norm3 = DeviationNorm(size)
        self.ffn = FeedForward(size, size)

    def forward(
        self, x: Tensor, condition: Tensor | None, mask: Tensor | None, cache: KeyValueCache | None
    ) -> Tensor:
        x = x + self.attn(self.norm1(x))
        x = x + self.cross_attn(self.norm2(x), condition, mask, cache)
        return x + self.ffn(self.norm3(x))


class Head(nn.Module):
    """The head turns tokens into vectors of slots, in fp32."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.norm_final = DeviationNorm(size)
        self.ffn_final = FeedForward(size, SLOTS)

    def forward(self, x: Tensor) -> Tensor:
        return self.ffn_final(self.norm_final(x.float()))


class Transformer(nn.Module):
    """This module holds the tensors that the authors keep under `model`. `Rdt` runs them.

    Their position embeddings have a leading axis of 1. Ours do not, so that FSDP2 can cut them by rows.
    """

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        size = arch.rdt.hidden_size
        self.t_embedder = ScalarEmbedding(size)
        self.freq_embedder = ScalarEmbedding(size)
        self.x_pos_embed = nn.Parameter(torch.zeros(LEADING_TOKENS + arch.pred_horizon, size))
        self.lang_cond_pos_embed = nn.Parameter(torch.zeros(arch.max_lang_cond_len, size))
        self.img_cond_pos_embed = nn.Parameter(torch.zeros(arch.img_cond_len, size))
        self.blocks = nn.ModuleList(Block(size, arch.rdt.num_heads) for _ in range(arch.rdt.depth))
        self.final_layer = Head(size)


class Rdt(nn.Module):
    """This network denoises a chunk of actions."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        size = arch.rdt.hidden_size
        self.model = Transformer(arch)
        self.lang_adaptor = _adaptor(arch.lang_adaptor, arch.lang_token_dim, size)
        self.img_adaptor = _adaptor(arch.img_adaptor, arch.img_token_dim, size)
        self.state_adaptor = _adaptor(arch.state_adaptor, 2 * SLOTS, size)

    def unit(self) -> Unit:
        """Return the network as a unit to shard.

        States and actions are not normalised, and bfloat16 has steps of a degree at 2 rad. So the modules
        that read and write them stay in fp32.
        """
        exact = [self.state_adaptor, self.model.final_layer]
        return Unit(self, list(self.model.blocks), trains=True, in_full_precision=exact)

    def forward(
        self, given: Conditions, noisy: Tensor, levels: Tensor, caches: Sequence[KeyValueCache] = ()
    ) -> Tensor:
        """Predict from `noisy`, float32 [batch, chunk, 128], at the noise `levels`, [batch].

        `caches` has one for each block, if a sampler will call again with the same conditions.
        """
        model = self.model
        dtype = model.x_pos_embed.dtype
        vectors = torch.cat([given.state[:, None], noisy], dim=1)
        vectors = torch.cat([vectors, given.slot_mask[:, None].expand_as(vectors)], dim=2)
        scalars = model.t_embedder(levels, dtype), model.freq_embedder(given.rate, dtype)
        x = torch.cat([*scalars, self.state_adaptor(vectors).to(dtype)], dim=1) + model.x_pos_embed

        text = pictures = None
        if not caches or caches[0].keys_and_values is None:
            text = self.lang_adaptor(given.text) + model.lang_cond_pos_embed[: given.text.shape[1]]
            pictures = self.img_adaptor(given.pictures) + model.img_cond_pos_embed
        in_turn = (text, given.text_mask[:, None, None]), (pictures, None)
        for index, block in enumerate(model.blocks):
            x = block(x, *in_turn[index % 2], caches[index] if caches else None)
        return model.final_layer(x[:, LEADING_TOKENS:])


def adaptor_depth(name: str) -> int:
    """Return the number of linear layers in an adaptor, whose name is `linear` or such as `mlp2x_gelu`."""
    return 1 if name == "linear" else int(name.removeprefix("mlp").removesuffix("x_gelu"))


def _adaptor(name: str, in_size: int, size: int) -> nn.Module:
    """Build the module that brings features to the blocks' width."""
    layers: list[nn.Module] = [nn.Linear(in_size, size)]
    for _ in range(adaptor_depth(name) - 1):
        layers += [nn.GELU(approximate="tanh"), nn.Linear(size, size)]
    return layers[0] if name == "linear" else nn.Sequential(*layers)
