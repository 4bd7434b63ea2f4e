"""This module divides a LeRobot policy into the blocks that FSDP2 shards one at a time."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from embodia.platform import torch_compat
from embodia.policies import Unit
from embodia.policies.gathering import Caller

# These are the blocks' classes, for the policies that do not name them. A block's weights must be used only
# while it is called, and pi0.5 and SmolVLA reach into their decoder layers from outside.
_BLOCKS = {
    "diffusion": ("DiffusionRgbEncoder", "DiffusionConditionalResidualBlock1d"),
    "smolvla": ("SmolVLMEncoderLayer", "LlamaMLP"),
    "pi0": ("SiglipEncoderLayer", "GemmaMLP"),
    "pi05": ("SiglipEncoderLayer", "GemmaMLP"),
    "groot": ("Qwen3VLVisionBlock", "Qwen3VLTextDecoderLayer", "BasicTransformerBlock"),
}


def unit_of(model: Any) -> Unit:
    """Return the model as a unit, whose root takes a function and calls it.

    A model without blocks is sharded as a whole. Weights stay in fp32, as LeRobot's autocast expects.
    """
    entry = Caller(model)
    classes = model._fsdp_wrap_modules or _BLOCKS.get(model.config.type, ())
    blocks = list(dict.fromkeys(_outermost(model, classes))) or [entry]
    return Unit(nn.Sequential(entry), blocks, trains=True, in_full_precision=[model])


def _outermost(module: nn.Module, classes: Sequence[str]) -> Iterator[nn.Module]:
    """Yield the modules of these classes that lie in no other such module."""
    for child in module.children():
        if type(child).__name__ in classes:
            yield child
        else:
            yield from _outermost(child, classes)


def set_training(model: nn.Module, training: bool) -> None:
    """Switch the model between training and evaluation, but keep BatchNorm frozen, as ACT does.

    Each rank would otherwise learn its own statistics, and checkpoints hold none.
    """
    model.train(training)
    for module in model.modules():
        if isinstance(module, torch_compat.BatchNorm):
            module.eval()
