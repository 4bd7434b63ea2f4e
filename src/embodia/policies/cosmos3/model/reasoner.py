"""This module holds the reasoner, the frozen half of Cosmos3, which is a causal language model.

Text never attends to the generator's tokens, so a prompt's keys and values are constants. The reasoner
computes them apart from the generator, without gradients, and they can be cached.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from embodia.platform.devices import upload
from embodia.policies.cosmos3.model.architecture import Architecture
from embodia.policies.cosmos3.model.layers import MLP, linear, norm, rotate, text_rotary

Prompt = tuple[int, ...]  # token ids


class CausalAttention(nn.Module):
    """This is causal grouped-query attention, which also returns its keys and values."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.head_dim = arch.head_dim
        self.to_q = linear(arch.hidden_size, arch.query_size)
        self.to_k = linear(arch.hidden_size, arch.key_size)
        self.to_v = linear(arch.hidden_size, arch.key_size)
        self.to_out = linear(arch.query_size, arch.hidden_size)
        self.norm_q = norm(arch.head_dim, arch) if arch.qk_norm_for_text else nn.Identity()
        self.norm_k = norm(arch.head_dim, arch) if arch.qk_norm_for_text else nn.Identity()

    def forward(self, x: Tensor, rotation: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output, and the keys and values. `ReasonerBlock.forward` gives the shapes."""
        q = self.to_q(x).unflatten(-1, (-1, self.head_dim))
        k = self.to_k(x).unflatten(-1, (-1, self.head_dim))
        v = self.to_v(x).unflatten(-1, (-1, self.head_dim))
        q = self.norm_q(q)
        k = self.norm_k(k)
        queries, keys, values = (t.transpose(1, 2) for t in (rotate(q, rotation), rotate(k, rotation), v))
        # Padding is on the right, where no real token looks, so it needs no mask.
        attended = F.scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=True)
        out = self.to_out(attended.transpose(1, 2).flatten(2))
        # The keys leave unrotated: on Edge, the generator first passes them through a norm that trains.
        return out, torch.stack([k, v], dim=1)


class ReasonerBlock(nn.Module):
    """This is one pre-norm transformer block of the language model."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.input_layernorm = norm(arch.hidden_size, arch)
        self.self_attn = CausalAttention(arch)
        self.post_attention_layernorm = norm(arch.hidden_size, arch)
        self.mlp = MLP(arch)

    def forward(self, x: Tensor, rotation: Tensor) -> tuple[Tensor, Tensor]:
        """Transform `x`, [prompts, tokens, hidden_size], whose `rotation` is [tokens, 2, head_dim / 2].

        Returns the new `x`, and the block's keys and values, [prompts, 2, tokens, key_value_heads, head_dim].
        """
        attended, keys_values = self.self_attn(self.input_layernorm(x), rotation)
        x = x + attended
        return x + self.mlp(self.post_attention_layernorm(x)), keys_values


class Reasoner(nn.Module):
    """The reasoner maps prompts to every layer's keys and values. It has no language head or vision tower."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.arch = arch
        self.embed_tokens = nn.Embedding(arch.vocab_size, arch.hidden_size)
        self.layers = nn.ModuleList(ReasonerBlock(arch) for _ in range(arch.num_hidden_layers))
        self.requires_grad_(False)
        # Where a device cannot hold both halves, this loads a layer's weights for as long as it is used.
        self.loaded: Callable[[nn.Module], AbstractContextManager[object]] = nullcontext

    @torch.no_grad()
    def forward(self, prompts: Sequence[Prompt]) -> list[Tensor]:
        """Return each prompt's keys and values, [layers, 2, tokens, key_value_heads, head_dim]."""
        device = self.embed_tokens.weight.device
        longest = max(map(len, prompts))
        padded = torch.tensor([prompt + (0,) * (longest - len(prompt)) for prompt in prompts])
        x = self.embed_tokens(upload(padded, device))
        rotation = text_rotary(torch.arange(longest, device=device), self.arch)
        by_layer = []
        for layer in self.layers:
            x, keys_values = layer(x, rotation)
            by_layer.append(keys_values)
        return [
            torch.stack([keys_values[index, :, : len(prompt)] for keys_values in by_layer])
            for index, prompt in enumerate(prompts)
        ]

    @torch.no_grad()
    def forward_unbatched(self, prompts: Sequence[Prompt]) -> list[Tensor]:
        """Do as `forward`, but so that no bit of a result depends on which prompts come together.

        Each layer takes all the prompts in turn, so its weights are still loaded only once.
        """
        device = self.embed_tokens.weight.device
        xs: Sequence[Tensor] = [self.embed_tokens(upload(torch.tensor([ids]), device)) for ids in prompts]
        rotations = [text_rotary(torch.arange(len(prompt), device=device), self.arch) for prompt in prompts]
        by_layer = []
        for layer in self.layers:
            with self.loaded(layer):
                xs, keys_values = zip(*map(layer, xs, rotations), strict=True)
            by_layer.append(keys_values)
        return [torch.cat(of_prompt) for of_prompt in zip(*by_layer, strict=True)]
