"""This module compares the kernels that train (bf16, packed and compiled) with eager fp32."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from embodia.platform import devices, torch_compat
from embodia.policies.cosmos3.define import check_model
from embodia.policies.cosmos3.interop import reference
from embodia.policies.cosmos3.model.architecture import Architecture
from embodia.policies.cosmos3.model.attention import Packing, pack
from embodia.policies.cosmos3.model.generator import Generator, GeneratorBlock
from embodia.policies.cosmos3.model.reasoner import Prompt, Reasoner
from embodia.policies.cosmos3.model.vae import VideoEncoder, load_autoencoder
from embodia.policies.cosmos3.model.weights import Weights

_MOST_BF16_ERROR = 0.1  # rounding gives about 0.01, and a wrong kernel about 1
_MOST_TIMES_EAGER_ERROR = 3
_SMALL_CLIP = (5, 3, 32, 32)
_DROID_CLIP = (33, 3, 544, 736)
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
    arch = check_model(folder)
    weights = Weights(folder)
    with torch.device("meta"):
        reasoner = Reasoner(arch)
        generator = Generator(arch)
    for model in (reasoner, generator):
        reference.load_while_running(model, weights, device)
    errors: dict[str, float] = {}

    # A hook compares each block on the inputs that the blocks before it really give.
    def compare(block: nn.Module, inputs: tuple[Any, ...]) -> None:
        for name, block_errors in _block_errors(arch, block, inputs, prompts, device, compiled).items():
            errors[name] = max(errors.get(name, 0), *block_errors)

    for number in {0, len(generator.layers) // 2, len(generator.layers) - 1}:
        generator.layers[number].register_forward_pre_hook(compare)
    with torch.no_grad(), reference.without_tf32():
        clips, prompts = reference.example(folder, reasoner, device)
        generator([clips])
    kernel_tolerance = _MOST_TIMES_EAGER_ERROR * min(errors["bfloat16"], _MOST_BF16_ERROR)
    return {
        name: Deviation(error, _MOST_BF16_ERROR if name == "bfloat16" else kernel_tolerance)
        for name, error in errors.items()
    }


def _block_errors(
    arch: Architecture,
    block: nn.Module,
    inputs: tuple[Any, ...],
    prompts: Sequence[Prompt],
    device: torch.device,
    compiled: bool,
) -> dict[str, list[float]]:
    """Run a copy of an fp32 block in bf16 in each way that can run here, and return each way's errors."""
    x, rotation, text, text_rotation, padded = inputs
    with torch.device("meta"):
        copy = GeneratorBlock(arch, lora_rank=None)
    copy.load_state_dict(block.state_dict(), assign=True)
    expected = _forward_and_backward(copy, copy, inputs)
    copy.bfloat16()

    first, second = map(len, prompts)
    tokens_each = len(x) // 2
    packed = pack([range(first), range(first, first + second)], [tokens_each] * 2, device, torch.bfloat16)
    variants: dict[str, tuple[Callable[..., Tensor], Packing]] = {"bfloat16": (copy, padded)}
    if packed.ragged is not None:
        variants["packing"] = (copy, packed)
    if compiled:
        compiled_forward = torch.compile(copy.forward, **torch_compat.compile_options(fullgraph=True))
        variants["compiled"] = (compiled_forward, packed)

    errors = {}
    for name, (forward, packing) in variants.items():
        bf16_inputs = (x.bfloat16(), rotation, text.bfloat16(), text_rotation, packing)
        actual = _forward_and_backward(copy, forward, bf16_inputs)
        errors[name] = list(map(_relative_error, actual, expected))
    return errors


@torch.enable_grad()
def _forward_and_backward(
    block: nn.Module, forward: Callable[..., Tensor], inputs: tuple[Any, ...]
) -> list[Tensor]:
    """Return the block's output, its input's gradient, and all its parameters' gradients end to end."""
    x = inputs[0].detach().requires_grad_()
    out = forward(x, *inputs[1:])
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out)
    input_gradient, *parameter_gradients = torch.autograd.grad(out, [x, *block.parameters()], upstream)
    return [out.detach(), input_gradient, torch.cat([gradient.flatten() for gradient in parameter_gradients])]


@torch.no_grad()
def compare_compiled_vae(folder: Path, device: torch.device) -> Deviation:
    """Compare the compiled VAE with the eager one, both in bf16.

    An accelerator gets a clip of DROID's size, because compilers have gone wrong only on large tensors.
    """

    def random_clip(shape: tuple[int, ...]) -> Tensor:
        rng = torch.Generator().manual_seed(0)
        return torch.randint(256, (1, *shape), generator=rng, dtype=torch.uint8).to(device)

    encoder = VideoEncoder(load_autoencoder(folder)).to(device)
    small_clip = random_clip(_SMALL_CLIP)
    with reference.without_tf32():
        in_fp32 = encoder(small_clip)
    encoder.bfloat16()
    rounding_error = min(_relative_error(encoder(small_clip), in_fp32), _MOST_BF16_ERROR)

    has_room = device.type != "cpu" and devices.free_memory(device) > _BYTES_FOR_DROID_CLIP
    clip = random_clip(_DROID_CLIP) if has_room else small_clip
    eager = encoder(clip)
    encoder.compile(**torch_compat.compile_options())
    return Deviation(_relative_error(encoder(clip), eager), _MOST_TIMES_EAGER_ERROR * rounding_error)


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return the norm of the difference over that of `expected`. A NaN counts as infinitely wrong."""
    error = (actual.float() - expected.float()).norm() / expected.float().norm()
    return error.nan_to_num(nan=float("inf")).item()
