"""Fills the reasoner and the generator from a diffusers folder, and from the checkpoints that lie over it."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, nn

from embodia.errors import InputError
from embodia.platform.storage.files import inside, read_json
from embodia.platform.tensors import TensorFiles, local, local_rows
from embodia.policies.base_model import FinetunedWeights
from embodia.policies.cosmos3.model.layers import LORA_SCALE
from embodia.policies.cosmos3.model.reasoner import Reasoner

INDEX = "transformer/diffusion_pytorch_model.safetensors.index.json"
SINGLE_FILE = "transformer/diffusion_pytorch_model.safetensors"


def weight_files(folder: Path) -> list[Path]:
    # Not the index in the folder's root: Edge's leaves out the generator.
    if (folder / INDEX).exists():
        names = sorted(set(read_json(folder / INDEX).get("weight_map", {}).values()))
        return [inside(folder / "transformer", name) for name in names]
    return [folder / SINGLE_FILE]


class Weights:
    def __init__(self, folder: Path, overlays: Sequence[FinetunedWeights] = ()) -> None:
        self.folder = folder
        self._base = TensorFiles(weight_files(folder))
        self._overlays = [_LazyOverlay(overlay) for overlay in reversed(overlays)]

    def check(self, module: nn.Module) -> None:
        """Refuses a folder that lacks one of the module's tensors, or has it in another shape."""
        shapes = {name: tuple(parameter.shape) for name, parameter in module.named_parameters()}
        if missing := [name for name in shapes if name not in self._base]:
            more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
            raise InputError(
                f"{self.folder / 'transformer'} lacks the tensor {missing[0]}{more}. "
                "Download the current revision of Cosmos3 Edge, Nano or Super."
            )
        for name, shape in shapes.items():
            if self._base.shape(name) != shape:
                raise InputError(
                    f"{self.folder / 'transformer'}: {name} has the shape {self._base.shape(name)}, and "
                    f"config.json implies {shape}. Download the model again."
                )

    def read(self, name: str, rows: slice = slice(None)) -> Tensor:
        """The newest version of a tensor, with any LoRA since then merged in."""
        stem, source, updates = name.removesuffix("weight"), self._base, []
        for overlay in self._overlays:
            if name in overlay.files:
                source = overlay.files
                break
            if not overlay.is_lora:
                break  # it has the whole generator, so this tensor was never trained
            if stem + "lora_A" in overlay.files:
                down, up = overlay.files.read(stem + "lora_A"), overlay.files.read(stem + "lora_B", rows)
                updates.append(LORA_SCALE * up.float() @ down.float())
        return sum(updates, start=source.read(name, rows))


class _LazyOverlay:
    """A full fine-tune hides all before it, so those need not exist any more."""

    def __init__(self, overlay: FinetunedWeights) -> None:
        self._overlay = overlay

    @cached_property
    def files(self) -> TensorFiles:
        return TensorFiles(self._overlay.folder().glob("*.safetensors"))

    @cached_property
    def is_lora(self) -> bool:
        return any(".lora_" in name for name in self.files.names)


@torch.no_grad()
def fill(module: nn.Module, device: torch.device, read: Callable[[str, slice], Tensor]) -> None:
    """Puts a module on `device`. Of a sharded one, each rank reads only its own rows."""
    if next(module.parameters()).is_meta:
        module.to_empty(device=device)
    for name, parameter in module.named_parameters():
        local(parameter).copy_(read(name, local_rows(parameter)))


def fill_when_used(reasoner: Reasoner, device: torch.device, read: Callable[[str, slice], Tensor]) -> None:
    """Only the embeddings stay on the device. Each layer is read again for each tour."""
    names = {module: name for name, module in reasoner.named_modules()}

    def fill_part(part: nn.Module) -> None:
        fill(part, device, lambda name, rows: read(f"{names[part]}.{name}", rows))

    @contextmanager
    def loaded(layer: nn.Module) -> Iterator[None]:
        fill_part(layer)
        yield
        layer.to_empty(device="meta")

    fill_part(reasoner.embed_tokens)
    reasoner.loaded = loaded


def fresh(name: str, shape: torch.Size, hidden_size: int, seed: int) -> Tensor:
    """A new action head, as NVIDIA starts it, or a new LoRA factor. It is the same on every rank."""
    if name.endswith((".bias.weight", ".lora_B")):
        return torch.zeros(shape)
    if name.endswith(".lora_A"):
        inputs = shape[1]
    else:
        inputs = shape[1] // hidden_size if name.startswith("action_proj_in.") else hidden_size
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    std = inputs**-0.5
    return nn.init.trunc_normal_(torch.empty(shape), std=std, a=-3 * std, b=3 * std, generator=generator)
