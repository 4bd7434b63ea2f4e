"""The frozen half. Text never attends to the generator, so a prompt's keys and values are constants."""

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
        q, k, v = (proj(x).unflatten(-1, (-1, self.head_dim)) for proj in (self.to_q, self.to_k, self.to_v))
        q, k = self.norm_q(q), self.norm_k(k)
        queries, keys, values = (t.transpose(1, 2) for t in (rotate(q, rotation), rotate(k, rotation), v))
        # Padding is on the right, where no real token looks, so it needs no mask.
        attended = F.scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=True)
        # The keys leave unrotated: on Edge, a norm that trains comes first.
        return self.to_out(attended.transpose(1, 2).flatten(2)), torch.stack([k, v], dim=1)


class ReasonerBlock(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.input_layernorm = norm(arch.hidden_size, arch)
        self.self_attn = CausalAttention(arch)
        self.post_attention_layernorm = norm(arch.hidden_size, arch)
        self.mlp = MLP(arch)

    def forward(self, x: Tensor, rotation: Tensor) -> tuple[Tensor, Tensor]:
        attended, keys_values = self.self_attn(self.input_layernorm(x), rotation)
        x = x + attended
        return x + self.mlp(self.post_attention_layernorm(x)), keys_values


class Reasoner(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.arch = arch
        self.embed_tokens = nn.Embedding(arch.vocab_size, arch.hidden_size)
        self.layers = nn.ModuleList(ReasonerBlock(arch) for _ in range(arch.num_hidden_layers))
        self.requires_grad_(False)
        # Where a device cannot hold both halves, this reads a layer's weights for as long as it is used.
        self.loaded: Callable[[nn.Module], AbstractContextManager[object]] = nullcontext

    @torch.no_grad()
    def forward(self, prompts: Sequence[Prompt]) -> list[Tensor]:
        """For each prompt, its keys and values: [layers, 2, tokens, heads, head_dim]."""
        device, longest = self.embed_tokens.weight.device, max(map(len, prompts))
        ids = torch.tensor([prompt + (0,) * (longest - len(prompt)) for prompt in prompts])
        x = self.embed_tokens(upload(ids, device))
        rotation = text_rotary(torch.arange(longest, device=device), self.arch)
        found = []
        for layer in self.layers:
            x, keys_values = layer(x, rotation)
            found.append(keys_values)
        return [torch.stack([kv[i, :, : len(prompt)] for kv in found]) for i, prompt in enumerate(prompts)]

    @torch.no_grad()
    def each_alone(self, prompts: Sequence[Prompt]) -> list[Tensor]:
        """The same, to the last bit whichever prompts come together, and still in one tour of the layers."""
        device = self.embed_tokens.weight.device
        xs = [self.embed_tokens(upload(torch.tensor([prompt]), device)) for prompt in prompts]
        rotations = [text_rotary(torch.arange(len(prompt), device=device), self.arch) for prompt in prompts]
        found = []
        for layer in self.layers:
            with self.loaded(layer):
                xs, keys_values = zip(*map(layer, xs, rotations), strict=True)  # type: ignore[assignment]
            found.append(keys_values)
        return [torch.cat(layers) for layers in zip(*found, strict=True)]
