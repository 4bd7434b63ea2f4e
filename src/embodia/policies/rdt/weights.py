"""This module reads and writes RDT's weights in the form that its authors publish."""

import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from embodia.errors import InputError
from embodia.policies.base_model import BaseModelRef
from embodia.policies.rdt.architecture import CONFIG, PICKLED_WEIGHTS, SAFE_WEIGHTS, Architecture
from embodia.policies.rdt.model import Rdt
from embodia.policies.toolkit import write_json
from embodia.policies.torch_toolkit import TensorFiles

_WITH_LEADING_AXIS = ("model.x_pos_embed", "model.lang_cond_pos_embed", "model.img_cond_pos_embed")


def read(base: BaseModelRef, arch: Architecture, trained: Path | None = None) -> dict[str, Tensor]:
    """Return the newest tensors: those in `trained`, of the last fine-tune, or else of the base model.

    Each of these holds the whole network. The tensors are mapped from their files where that is possible.
    """
    if trained is None and base.overlays:
        trained = base.overlays[-1].folder()
    if trained:
        origin = str(trained)
        tensors = _read_safetensors(sorted(trained.glob("*.safetensors")))
    else:
        origin = base.location
        tensors = _read_published(base.folder(), origin)
    _check(tensors, arch, origin)
    return tensors


def write(tensors: Mapping[str, Tensor], arch: Architecture, folder: Path) -> None:
    """Write a folder that the authors' `RDTRunner.from_pretrained` loads."""
    write_json(folder / CONFIG, arch)
    published = {
        name: value[None] if name in _WITH_LEADING_AXIS else value for name, value in tensors.items()
    }
    torch.save(published, folder / PICKLED_WEIGHTS)


def _read_safetensors(paths: list[Path]) -> dict[str, Tensor]:
    files = TensorFiles(paths)
    return {name: files.read(name) for name in files.names}


def _read_published(folder: Path, origin: str) -> dict[str, Tensor]:
    """Read a model's folder. Of the two kinds of file, the authors' code too prefers safetensors."""
    if (folder / SAFE_WEIGHTS).is_file():
        tensors = _read_safetensors([folder / SAFE_WEIGHTS])
    elif (folder / PICKLED_WEIGHTS).is_file():
        tensors = _read_pickle(folder / PICKLED_WEIGHTS, f"{origin}/{PICKLED_WEIGHTS}")
    else:
        raise InputError(f"{origin} has neither {PICKLED_WEIGHTS} nor {SAFE_WEIGHTS}. Copy it again.")
    return {
        name: value.squeeze(0) if name in _WITH_LEADING_AXIS else value for name, value in tensors.items()
    }


def _read_pickle(file: Path, origin: str) -> dict[str, Tensor]:
    try:
        tensors = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError, ValueError) as error:
        raise InputError(
            f"{origin} is damaged, or holds other objects than tensors, whose code is never run here. Copy "
            "it again, or save the model's state_dict alone."
        ) from error
    if not isinstance(tensors, dict) or not all(isinstance(value, Tensor) for value in tensors.values()):
        raise InputError(f"{origin} does not hold tensors by name. Save the model's state_dict alone.")
    return tensors


def _check(tensors: Mapping[str, Tensor], arch: Architecture, origin: str) -> None:
    """Refuse tensors that are missing, of another shape, or of a module that this network lacks."""
    with torch.device("meta"):
        expected = Rdt(arch).state_dict()
    fix = "Give a model of RDT-1B's family, with its own config.json."
    for name, wanted in expected.items():
        if name not in tensors:
            raise InputError(f"{origin} lacks the tensor {name}. {fix}")
        if tensors[name].shape != wanted.shape:
            raise InputError(
                f"{origin}: {name} has the shape {tuple(tensors[name].shape)}, and {CONFIG} implies "
                f"{tuple(wanted.shape)}. {fix}"
            )
    for name in tensors:
        if name not in expected:
            raise InputError(f"{origin} has the tensor {name}, which RDT does not use. {fix}")
