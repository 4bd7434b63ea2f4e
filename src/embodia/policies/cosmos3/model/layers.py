"""This module holds the layers that the reasoner and the generator are made of."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from embodia.policies.cosmos3.model.architecture import Architecture

LORA_SCALE = 2  # alpha / rank

_TIME_FREQUENCIES = 128
_LONGEST_TIME_PERIOD = 10000
_Y_AXIS = 1  # of a position, whose axis 0 is time
_X_AXIS = 2


def linear(inputs: int, outputs: int) -> nn.Linear:
    """Return a linear layer without a bias."""
    return nn.Linear(inputs, outputs, bias=False)


def store_by_columns(module: nn.Module) -> None:
    """Transpose the memory of a module's linear layers, without changing their values.

    A CPU repacks a weight for every product. That is quicker from this layout, which shows with few tokens.
    """
    for layer in module.modules():
        if isinstance(layer, nn.Linear):
            layer.weight.data = layer.weight.data.T.contiguous().T


def norm(size: int, arch: Architecture) -> nn.RMSNorm:
    """Return an RMSNorm with the architecture's epsilon."""
    return nn.RMSNorm(size, eps=arch.rms_norm_eps)


class MLP(nn.Module):
    """This is a block's feed-forward network: SwiGLU on Nano and Super, and a squared ReLU on Edge."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.gate_proj = linear(arch.hidden_size, arch.intermediate_size) if arch.gated else None
        self.up_proj = linear(arch.hidden_size, arch.intermediate_size)
        self.down_proj = linear(arch.intermediate_size, arch.hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        """Map [..., hidden_size] to the same shape."""
        if self.gate_proj is None:
            return self.down_proj(F.relu(self.up_proj(x)).square())
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class LoraLinear(nn.Linear):
    """This linear layer adds a trained matrix of low rank to a frozen one (LoRA, Hu et al. 2021)."""

    def __init__(self, inputs: int, outputs: int, rank: int) -> None:
        super().__init__(inputs, outputs, bias=False)
        self.lora_A = nn.Parameter(torch.empty(rank, inputs))
        self.lora_B = nn.Parameter(torch.empty(outputs, rank))

    def forward(self, input: Tensor) -> Tensor:
        """Map [..., inputs] to [..., outputs]."""
        return super().forward(input) + F.linear(LORA_SCALE * F.linear(input, self.lora_A), self.lora_B)


class DomainLinear(nn.Module):
    """This linear layer has separate weights for each embodiment domain."""

    def __init__(self, inputs: int, outputs: int, domains: int) -> None:
        super().__init__()
        self.fc = nn.Embedding(domains, inputs * outputs)
        self.bias = nn.Embedding(domains, outputs)

    def forward(self, x: Tensor, domain: int) -> Tensor:
        """Map [..., inputs] to [..., outputs], with the weights of one domain."""
        weight = self.fc.weight[domain].view(x.shape[-1], -1)
        return x @ weight + self.bias.weight[domain]


class TimeEmbedder(nn.Module):
    """This module embeds the noise level with sinusoidal features and an MLP. It must stay in fp32."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.linear_1 = nn.Linear(2 * _TIME_FREQUENCIES, size)
        self.linear_2 = nn.Linear(size, size)

    def forward(self, time: Tensor) -> Tensor:
        """Map [samples], from 0 to 1, to [samples, size]."""
        index = torch.arange(_TIME_FREQUENCIES, device=time.device)
        frequencies = torch.exp(-math.log(_LONGEST_TIME_PERIOD) * index / _TIME_FREQUENCIES)
        angles = time[:, None] * frequencies
        features = torch.cat([angles.cos(), angles.sin()], dim=-1)
        return self.linear_2(F.silu(self.linear_1(features)))


def rotary(positions: Tensor, arch: Architecture) -> Tensor:
    """Return the cosines and sines of the multimodal rotary embedding (M-RoPE), [tokens, 2, head_dim / 2].

    `positions` is [tokens, 3], in time, y and x. As in Qwen3-VL, the frequencies read these axes in turn, and
    those that are left over read time. Positions must be in fp32: in bf16, all of a clip's positions near
    15,000 would be the same number.
    """
    index = torch.arange(arch.head_dim // 2, device=positions.device)
    frequencies = 1.0 / arch.rope_theta ** (2 * index / arch.head_dim)
    axis_in_turn = index % 3
    reads_y = (axis_in_turn == _Y_AXIS) & (index < 3 * arch.rope_axes_dim[_Y_AXIS])
    reads_x = (axis_in_turn == _X_AXIS) & (index < 3 * arch.rope_axes_dim[_X_AXIS])
    axis = torch.where(reads_y | reads_x, axis_in_turn, 0)
    angles = positions[:, axis] * frequencies
    return torch.stack([angles.cos(), angles.sin()], dim=1)


def text_rotary(positions: Tensor, arch: Architecture) -> Tensor:
    """Return `rotary` for text, whose position, [tokens], is the same on all three axes."""
    return rotary(positions.float()[:, None].expand(-1, 3), arch)


def rotate(x: Tensor, rotation: Tensor) -> Tensor:
    """Rotate [..., tokens, heads, head_dim] by the output of `rotary`, pairing the two halves of a head."""
    cos = rotation[:, :1]
    sin = rotation[:, 1:]
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)
