"""Which parts of a LeRobot policy are sharded on their own."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import nn

from embodia.policies import Unit

# For the policies that do not say. A block's weights must be used only while it is called, and pi0.5 and
# SmolVLA reach into their decoder layers from outside.
_BLOCKS = {
    "diffusion": ("DiffusionRgbEncoder", "DiffusionConditionalResidualBlock1d"),
    "smolvla": ("SmolVLMEncoderLayer", "LlamaMLP"),
    "pi0": ("SiglipEncoderLayer", "GemmaMLP"),
    "pi05": ("SiglipEncoderLayer", "GemmaMLP"),
    "groot": ("Qwen3VLVisionBlock", "Qwen3VLTextDecoderLayer", "BasicTransformerBlock"),
}


class _Entry(nn.Module):
    """FSDP2 gathers weights around `forward`, so every method of the policy is called through this one."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, call: Callable[[], Any]) -> Any:
        return call()


def unit_of(model: Any) -> Unit:
    """Its root takes a function, and calls it. Weights stay in fp32, as LeRobot's autocast expects."""
    entry = _Entry(model)
    classes = model._fsdp_wrap_modules or _BLOCKS.get(model.config.type, ())
    blocks = list(dict.fromkeys(_outermost(model, classes))) or [entry]
    return Unit(nn.Sequential(entry), blocks, trains=True, in_full_precision=[model])


def _outermost(module: nn.Module, classes: Sequence[str]) -> Iterator[nn.Module]:
    for child in module.children():
        yield from [child] if type(child).__name__ in classes else _outermost(child, classes)


def set_training(model: nn.Module, training: bool) -> None:
    """BatchNorm keeps its statistics, as in ACT: each rank would learn its own, and checkpoints hold none."""
    model.train(training)
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.eval()
