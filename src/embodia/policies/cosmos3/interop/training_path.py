"""This module compares the kernels that train (bf16, packed and compiled) with eager fp32."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from embodia.platform import devices, torch_compat
from embodia.policies.cosmos3.define import check_model
from embodia.policies.cosmos3.interop import reference
from embodia.policies.cosmos3.model.attention import pack
from embodia.policies.cosmos3.model.generator import Generator, GeneratorBlock
from embodia.policies.cosmos3.model.reasoner import Reasoner
from embodia.policies.cosmos3.model.vae import VideoEncoder, load_autoencoder
from embodia.policies.cosmos3.model.weights import Weights

_MOST_BF16_ERROR = 0.1  # rounding gives about 0.01, and a wrong kernel about 1
_MOST_TIMES_EAGER_ERROR = 3
_SMALL_CLIP, _DROID_CLIP = (5, 3, 32, 32), (33, 3, 544, 736)
_BYTES_FOR_DROID_CLIP = 12 * 2**30


@dataclass(frozen=True)
class Deviation:
    """A deviation is the norm of a difference over that of the right value, with its tolerance."""

    error: float
    tolerance: float


def compare_blocks(folder: Path, device: torch.device, compiled: bool) -> dict[str, Deviation]:
    """Compare the output and the gradients of the first, the middle and the last block with fp32's.

    The result has "bfloat16", and where they can run, "packing" and "compiled". Those two may stray only
    a few times as far as eager bf16 does, so that weights which are hard on bf16 do not fail them.
    """
    arch, weights = check_model(folder), Weights(folder)
    with torch.device("meta"):
        reasoner, generator = Reasoner(arch), Generator(arch)
    for model in (reasoner, generator):
        reference.load_while_running(model, weights, device)
    errors: dict[str, float] = {}

    def compare(block: nn.Module, inputs: tuple[Any, ...]) -> None:
        x, rotation, text, text_rotation, padded = inputs
        with torch.device("meta"):
            twin = GeneratorBlock(arch, lora_rank=None)
        twin.load_state_dict(block.state_dict(), assign=True)
        right = _forward_and_backward(twin, twin, inputs)
        twin.bfloat16()
        first, second = map(len, prompts)
        places = [range(first), range(first, first + second)]
        packed = pack(places, [len(x) // 2] * 2, device, torch.bfloat16)
        ways: dict[str, tuple[Callable[..., Tensor], Any]] = {"bfloat16": (twin, padded)}
        if packed.ragged is not None:
            ways["packing"] = twin, packed
        if compiled:
            ways["compiled"] = (
                torch.compile(twin.forward, **torch_compat.compile_options(fullgraph=True)),
                packed,
            )
        for name, (forward, packing) in ways.items():
            found = _forward_and_backward(
                twin, forward, (x.bfloat16(), rotation, text.bfloat16(), text_rotation, packing)
            )
            errors[name] = max(errors.get(name, 0), *map(_error, found, right))

    for number in {0, len(generator.layers) // 2, len(generator.layers) - 1}:
        generator.layers[number].register_forward_pre_hook(compare)
    with torch.no_grad(), reference.without_tf32():
        clips, prompts = reference.example(folder, reasoner, device)
        generator([clips])
    beside_eager = _MOST_TIMES_EAGER_ERROR * min(errors["bfloat16"], _MOST_BF16_ERROR)
    return {
        name: Deviation(error, _MOST_BF16_ERROR if name == "bfloat16" else beside_eager)
        for name, error in errors.items()
    }


@torch.enable_grad()
def _forward_and_backward(
    block: nn.Module, forward: Callable[..., Tensor], inputs: tuple[Any, ...]
) -> list[Tensor]:
    """Return the block's output, its input's gradient, and all its parameters' gradients end to end."""
    x = inputs[0].detach().requires_grad_()
    out = forward(x, *inputs[1:])
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out)
    of_input, *of_parameters = torch.autograd.grad(out, [x, *block.parameters()], upstream)
    return [out.detach(), of_input, torch.cat([gradient.flatten() for gradient in of_parameters])]


@torch.no_grad()
def compare_compiled_vae(folder: Path, device: torch.device) -> Deviation:
    """Compare the compiled VAE with the eager one, both in bf16.

    An accelerator gets a clip of DROID's size, because compilers have gone wrong only on large tensors.
    """

    def clip(shape: tuple[int, ...]) -> Tensor:
        random = torch.Generator().manual_seed(0)
        return torch.randint(256, (1, *shape), generator=random, dtype=torch.uint8).to(device)

    encoder, small = VideoEncoder(load_autoencoder(folder)).to(device), clip(_SMALL_CLIP)
    with reference.without_tf32():
        right = encoder(small)
    encoder.bfloat16()
    rounding = min(_error(encoder(small), right), _MOST_BF16_ERROR)
    has_room = device.type != "cpu" and devices.free_memory(device) > _BYTES_FOR_DROID_CLIP
    pictures = clip(_DROID_CLIP) if has_room else small
    eager = encoder(pictures)
    encoder.compile(**torch_compat.compile_options())
    return Deviation(_error(encoder(pictures), eager), _MOST_TIMES_EAGER_ERROR * rounding)


def _error(found: Tensor, right: Tensor) -> float:
    error = (found.float() - right.float()).norm() / right.float().norm()
    return error.nan_to_num(nan=float("inf")).item()
