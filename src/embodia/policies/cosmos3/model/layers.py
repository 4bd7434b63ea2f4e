"""The pieces that the reasoner and the generator are made of."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from embodia.policies.cosmos3.model.architecture import Architecture

LORA_SCALE = 2


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


def store_by_columns(module: nn.Module) -> None:
    """Transpose the memory of a module's linear layers, without changing their values.

    A CPU repacks a weight for every product. That is quicker from this layout, which shows with few tokens.
    """
    for layer in module.modules():
        if isinstance(layer, nn.Linear):
            layer.weight.data = layer.weight.data.T.contiguous().T


def norm(size: int, arch: Architecture) -> nn.RMSNorm:
    return nn.RMSNorm(size, eps=arch.rms_norm_eps)


class MLP(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.gate_proj = linear(arch.hidden_size, arch.intermediate_size) if arch.gated else None
        self.up_proj = linear(arch.hidden_size, arch.intermediate_size)
        self.down_proj = linear(arch.intermediate_size, arch.hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        if self.gate_proj is None:
            return self.down_proj(F.relu(self.up_proj(x)).square())
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class LoraLinear(nn.Linear):
    """A frozen matrix plus a trained one of low rank."""

    def __init__(self, inputs: int, outputs: int, rank: int) -> None:
        super().__init__(inputs, outputs, bias=False)
        self.lora_A = nn.Parameter(torch.empty(rank, inputs))
        self.lora_B = nn.Parameter(torch.empty(outputs, rank))

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) + F.linear(LORA_SCALE * F.linear(input, self.lora_A), self.lora_B)


class DomainLinear(nn.Module):
    """A linear layer with weights of its own for each embodiment domain."""

    def __init__(self, inputs: int, outputs: int, domains: int) -> None:
        super().__init__()
        self.fc = nn.Embedding(domains, inputs * outputs)
        self.bias = nn.Embedding(domains, outputs)

    def forward(self, x: Tensor, domain: int) -> Tensor:
        return x @ self.fc.weight[domain].view(x.shape[-1], -1) + self.bias.weight[domain]


class TimeEmbedder(nn.Module):
    """It stays in fp32."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.linear_1 = nn.Linear(256, size)
        self.linear_2 = nn.Linear(size, size)

    def forward(self, time: Tensor) -> Tensor:
        angles = time[:, None] * torch.exp(-math.log(10000) * torch.arange(128, device=time.device) / 128)
        return self.linear_2(F.silu(self.linear_1(torch.cat([angles.cos(), angles.sin()], dim=-1))))


def rotary(positions: Tensor, arch: Architecture) -> Tensor:
    """Cosines and sines [tokens, 2, head_dim / 2] for fp32 positions [tokens, 3] in time, y and x.

    In bf16, all of a clip's positions near 15,000 would be the same number.
    """
    index = torch.arange(arch.head_dim // 2, device=positions.device)
    frequencies = 1.0 / arch.rope_theta ** (2 * index / arch.head_dim)
    reads_y = (index % 3 == 1) & (index < 3 * arch.rope_axes_dim[1])
    reads_x = (index % 3 == 2) & (index < 3 * arch.rope_axes_dim[2])
    angles = positions[:, reads_y + 2 * reads_x] * frequencies
    return torch.stack([angles.cos(), angles.sin()], dim=1)


def text_rotary(positions: Tensor, arch: Architecture) -> Tensor:
    return rotary(positions.float()[:, None].expand(-1, 3), arch)


def rotate(x: Tensor, rotation: Tensor) -> Tensor:
    """Applies `rotary` to [..., tokens, heads, head_dim]."""
    cos, sin = rotation[:, :1], rotation[:, 1:]
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)
