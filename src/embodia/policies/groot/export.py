"""This module writes a trained policy back in the layout of the model that it started from."""

import shutil
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from embodia.policies import PolicySpec
from embodia.policies.groot import folders, lerobot_layout, nvidia_layout
from embodia.policies.groot.config import GrootConfig
from embodia.policies.groot.convention import Convention
from embodia.policies.groot.weights import Weights, is_projector
from embodia.policies.toolkit import read_json, say, write_json


def export(settings: GrootConfig, spec: PolicySpec, out: Path) -> None:
    """Write the weights, the configuration and the statistics, and Eagle's files for acting here."""
    convention = Convention.of(spec)
    source = spec.base.folder()
    (out / folders.EAGLE).mkdir(parents=True)
    eagle = convention.eagle.folder() if convention.eagle else source / folders.EAGLE
    for name in folders.EAGLE_FILES:
        shutil.copyfile(eagle / name, out / folders.EAGLE / name)
    write = nvidia_layout.write if convention.layout == "nvidia" else lerobot_layout.write
    write(source, out, convention.inputs, spec.robots[0].embodiment, settings)
    _write_weights(spec, convention, out)
    if convention.layout == "nvidia":
        inputs = convention.inputs
        state, action = (
            ", ".join(f"{one.key} ({one.mode})" for one in vector) or "none"
            for vector in (inputs.state, inputs.action)
        )
        say(
            f"In Isaac-GR00T it needs the tag {inputs.tag}, and a data config with the videos "
            f"{', '.join(view.key for view in inputs.views)}; the states {state}; and the actions {action}."
        )


def _write_weights(spec: PolicySpec, convention: Convention, out: Path) -> None:
    """Write each of the model's files again, with the trained tensors in their places."""
    source = spec.base.folder()
    slot = convention.inputs.slot
    weights = Weights(source, convention.layout, slot, [overlay.folder() for overlay in spec.base.overlays])
    trained = {stored: name for name in weights.trained_names for stored in weights.stored_names(name)}
    total_bytes = 0
    for file in folders.weight_files(source):
        with safe_open(file, "pt") as opened:
            tensors = {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118
            metadata = opened.metadata()
        for stored in trained.keys() & tensors.keys():
            values = weights.read(trained[stored])
            # Neither the trained values nor the other embodiments' lose any precision.
            tensor = tensors[stored].to(torch.promote_types(values.dtype, tensors[stored].dtype), copy=True)
            if is_projector(trained[stored]):
                tensor[slot] = values.t()
            else:
                tensor.copy_(values)
            tensors[stored] = tensor
        save_file(tensors, out / file.name, metadata)
        total_bytes += sum(tensor.nbytes for tensor in tensors.values())
    if (source / folders.INDEX).exists():
        write_json(
            out / folders.INDEX, read_json(source / folders.INDEX) | {"metadata": {"total_size": total_bytes}}
        )
