"""This module checks a Cosmos3 model for `embodia doctor --model`."""

from collections.abc import Iterator
from pathlib import Path

import torch

from embodia.errors import Check
from embodia.platform import compiling, devices
from embodia.policies.cosmos3.interop import reference, training_path

_TOLERANCE = 1e-3  # fp32 rounding over 64 layers stays well below it, and a wrong formula does not
# Each check has a baseline to compare with, and a way around its failure.
_TRAINING_PATH = {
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
    """Check each kernel that training would use on this machine, and report the others as absent."""
    device = devices.current()
    obstacle = compiling.why_cannot_compile(device, torch.bfloat16)
    deviations = training_path.compare_blocks(folder, device, compiled=not obstacle)
    if not obstacle:
        deviations["compiled-vae"] = training_path.compare_compiled_vae(folder, device)
    for name, (baseline, fix) in _TRAINING_PATH.items():
        if name in deviations:
            yield _judge(name, deviations[name], baseline, fix)
        elif name == "packing":
            detail = f"There is no flash kernel on {device.type} here, so attention uses padding and masks."
            yield Check(name, "absent", detail)
        else:
            yield Check(name, "absent", f"{obstacle} Training runs eagerly.")


def _judge(name: str, deviation: training_path.Deviation, baseline: str, fix: str) -> Check:
    detail = (
        f"differs from {baseline} by {deviation.error:.1e} of the norm, "
        f"and {deviation.tolerance:.1e} is allowed"
    )
    if deviation.error <= deviation.tolerance:
        return Check(name, "ok", detail)
    return Check(name, "failed", f"{detail}. {fix}")
