"""This module checks a Cosmos3 model for `embodia doctor --model`."""

from collections.abc import Iterator
from pathlib import Path

import torch

from embodia.errors import Check
from embodia.platform import compiling, devices
from embodia.policies.cosmos3.interop import reference, training_path

_TOLERANCE = 1e-3  # fp32 rounding over 64 layers stays well below it, and a wrong formula does not
_TRAINING_PATH = {  # each check's reference, and the way around its failure
    "bfloat16": ("float32", "Train with --set precision=float32, and please report it"),
    "packing": ("float32", "Try another release of torch, and please report it"),
    "compiled": ("float32", "Train with --set compile=false, and please report it"),
    "compiled-vae": ("the eager VAE", "Train with --set compile=false, and please report it"),
}


def check_model(folder: Path) -> Iterator[Check]:
    """Compare our forward pass with diffusers', and then the kernels that train with eager fp32."""
    for output, difference in reference.compare(folder, devices.current()).items():
        detail = f"differs from diffusers by {difference:.1e} of the largest value"
        if difference <= _TOLERANCE:
            yield Check(output, "ok", detail)
        else:
            fix = "Do not train on this model; please report it with its transformer/config.json"
            yield Check(output, "failed", f"{detail}. {fix}")
    yield from _check_training_path(folder)


def _check_training_path(folder: Path) -> Iterator[Check]:
    device = devices.current()
    obstacle = compiling.obstacle(device, torch.bfloat16)
    found = training_path.compare_blocks(folder, device, compiled=not obstacle)
    if not obstacle:
        found["compiled-vae"] = training_path.compare_compiled_vae(folder, device)
    for name, (beside, fix) in _TRAINING_PATH.items():
        if name not in found:
            no_kernel = (
                f"There is no flash kernel on {device.type} here, so attention uses padding and masks."
            )
            yield Check(
                name, "absent", no_kernel if name == "packing" else f"{obstacle} Training runs eagerly."
            )
            continue
        error, tolerance = found[name].error, found[name].tolerance
        detail = f"differs from {beside} by {error:.1e} of the norm, and {tolerance:.1e} is allowed"
        yield Check(name, "ok", detail) if error <= tolerance else Check(name, "failed", f"{detail}. {fix}")
