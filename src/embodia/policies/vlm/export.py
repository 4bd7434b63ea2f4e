"""This module writes a trained planner as a folder that transformers loads, one file at a time."""

import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from embodia.platform.storage.files import write_json
from embodia.policies.base_model import BaseModelRef
from embodia.policies.vlm import folders
from embodia.policies.vlm.chats import GENERATION_CONFIG, Chats
from embodia.policies.vlm.config import VlmConfig
from embodia.policies.vlm.weights import Finetunes, Weights

_BYTES_PER_FILE = 5 * 10**9


def export(settings: VlmConfig, base: BaseModelRef, out: Path) -> None:
    """Write the base model with its fine-tunes merged in, in the precision of the last one.

    Tensors keep the base model's keys and layout. transformers would save experts with their axes in its own
    order, and other programs expect the published one.
    """
    [trained] = Finetunes(base.overlays[-1:]).files
    dtype = trained.read(trained.names[0], slice(1)).dtype
    weights = Weights(base, dtype)
    out.mkdir(parents=True, exist_ok=True)
    weight_map: dict[str, str] = {}
    total_size = 0
    for number, tensors in enumerate(_by_file(weights.as_stored(dtype)), start=1):
        file = f"model-{number:05d}.safetensors"
        save_file(tensors, out / file, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(tensors, file)
        total_size += sum(tensor.nbytes for tensor in tensors.values())
    write_json(out / folders.INDEX, {"metadata": {"total_size": total_size}, "weight_map": weight_map})
    weights.model.config.save_pretrained(out)
    Chats(base, settings.picture_size).processor.save_pretrained(out)
    generation_config = base.folder() / GENERATION_CONFIG
    if generation_config.is_file():
        shutil.copyfile(generation_config, out / GENERATION_CONFIG)


def _by_file(named: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    tensors: dict[str, Tensor] = {}
    size = 0
    for key, tensor in named:
        if size >= _BYTES_PER_FILE:
            yield tensors
            tensors = {}
            size = 0
        tensors[key] = tensor.clone(memory_format=torch.contiguous_format)  # it may share its memory
        size += tensor.nbytes
    yield tensors
