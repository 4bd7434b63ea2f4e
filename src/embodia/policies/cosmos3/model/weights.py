"""This module loads the networks' weights from a diffusers folder, and from the checkpoints trained on it."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, nn

from embodia.errors import InputError
from embodia.platform.storage.files import inside, read_json
from embodia.platform.tensors import ReadRows, TensorFiles, fill
from embodia.policies.base_model import FinetunedWeights
from embodia.policies.cosmos3.model.layers import LORA_SCALE
from embodia.policies.cosmos3.model.reasoner import Reasoner

INDEX = "transformer/diffusion_pytorch_model.safetensors.index.json"
SINGLE_FILE = "transformer/diffusion_pytorch_model.safetensors"


def weight_files(folder: Path) -> list[Path]:
    """Return the transformer's safetensors files."""
    # The folder's root has an index too, but Edge's leaves out the generator.
    if (folder / INDEX).exists():
        names = sorted(set(read_json(folder / INDEX).get("weight_map", {}).values()))
        return [inside(folder / "transformer", name) for name in names]
    return [folder / SINGLE_FILE]


class Weights:
    """This class reads the transformer's tensors from a base model and its fine-tunes, given oldest first."""

    def __init__(self, folder: Path, overlays: Sequence[FinetunedWeights] = ()) -> None:
        self.folder = folder
        self._base = TensorFiles(weight_files(folder))
        self._overlays = [_LazyOverlay(overlay) for overlay in reversed(overlays)]

    def check(self, module: nn.Module) -> None:
        """Raise `InputError` if the base model lacks one of the module's tensors, or has another shape."""
        shapes = {name: tuple(parameter.shape) for name, parameter in module.named_parameters()}
        missing = [name for name in shapes if name not in self._base]
        if missing:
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
        """Return the newest version of a tensor's `rows`, with any later LoRA updates merged in."""
        prefix = name.removesuffix("weight")
        source = self._base
        lora_updates = []
        for overlay in self._overlays:  # newest first
            if name in overlay.files:
                source = overlay.files
                break
            if not overlay.is_lora:
                break  # it has the whole generator, so this tensor was never trained
            if prefix + "lora_A" in overlay.files:
                down = overlay.files.read(prefix + "lora_A")
                up = overlay.files.read(prefix + "lora_B", rows)
                lora_updates.append(lora_update(down, up))
        return sum(lora_updates, start=source.read(name, rows))


def lora_update(down: Tensor, up: Tensor) -> Tensor:
    """Return what a pair of LoRA factors adds to a weight, in fp32."""
    return LORA_SCALE * up.float() @ down.float()


class _LazyOverlay:
    """This class opens a fine-tune only when it is read. Those behind a full one need no longer exist."""

    def __init__(self, overlay: FinetunedWeights) -> None:
        self._overlay = overlay

    @cached_property
    def files(self) -> TensorFiles:
        """The fine-tune's tensors."""
        return TensorFiles(self._overlay.folder().glob("*.safetensors"))

    @cached_property
    def is_lora(self) -> bool:
        """Whether the fine-tune holds LoRA factors, and not the whole generator."""
        return any(".lora_" in name for name in self.files.names)


def fill_when_used(reasoner: Reasoner, device: torch.device, read: ReadRows) -> None:
    """Load only the reasoner's embeddings, and have `forward_unbatched` read each layer while it runs."""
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


def initial_value(name: str, shape: torch.Size, hidden_size: int, seed: int) -> Tensor:
    """Initialise a tensor of the action heads, as NVIDIA does, or a LoRA factor. All ranks get the same."""
    if name.endswith((".bias.weight", ".lora_B")):
        return torch.zeros(shape)
    if name.endswith(".lora_A"):
        fan_in = shape[1]
    elif name.startswith("action_proj_in."):
        fan_in = shape[1] // hidden_size  # each domain's matrix is stored as one row
    else:
        fan_in = hidden_size
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    std = fan_in**-0.5
    return nn.init.trunc_normal_(torch.empty(shape), std=std, a=-3 * std, b=3 * std, generator=generator)
