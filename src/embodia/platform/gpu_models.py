"""This module lists the memory and the speed of common GPUs."""

import re
from dataclasses import dataclass

from embodia.errors import InputError


@dataclass(frozen=True)
class GpuModel:
    """A GPU model has `memory` GiB free once the driver has started, and a published peak of `tflops`.

    The peak is for dense bf16 products that are summed in fp32, as training does them.
    """

    name: str
    memory: float
    tflops: float


H100 = GpuModel("H100", 79, 989)
MODELS = (
    H100,
    GpuModel("H100-PCIe", 79, 756),
    GpuModel("H100-NVL", 93, 835),
    GpuModel("H200", 139, 989),
    GpuModel("H200-NVL", 139, 835),
    GpuModel("B200", 178, 2250),
    GpuModel("A100", 79, 312),
    GpuModel("A100-40GB", 39, 312),
    GpuModel("A800", 79, 312),
    GpuModel("A40", 44, 150),
    GpuModel("A10", 21.5, 125),
    GpuModel("A10G", 21.5, 70),
    GpuModel("L40S", 44, 362),
    GpuModel("L40", 44, 181),
    GpuModel("L4", 21.5, 121),
    GpuModel("RTX-PRO-6000", 94, 504),
    GpuModel("RTX-6000-Ada", 47, 364),
    GpuModel("RTX-A6000", 47, 155),
    GpuModel("RTX-5090", 31, 210),
    GpuModel("RTX-4090", 23, 165),
    GpuModel("RTX-4080", 15, 97),
    GpuModel("RTX-3090", 23, 71),
    GpuModel("MI300X", 191, 1307),
)
_OTHER_CHIPS = {"laptop", "ti", "super", "d", "mig", "max"}  # these words turn a name into another model's


def _words(name: str) -> set[str]:
    """Split a GPU's name into lower-case words. "RTX" is left out, as users often omit it."""
    return set(re.findall(r"[a-z\d]+", name.lower().replace("rtx", " ")))


def find(name: str) -> GpuModel | None:
    """Return the model that a user or a driver calls `name`, such as "4090" or "NVIDIA A100-SXM4-40GB"."""
    words = _words(name)
    if words & _OTHER_CHIPS:
        return None
    matches = [model for model in MODELS if _words(model.name) <= words]
    # The most specific name wins, so that "H100 PCIe" is not taken for "H100".
    return max(matches, key=lambda model: len(_words(model.name)), default=None)


def named(name: str) -> GpuModel:
    """Return the model called `name`, or refuse the name."""
    model = find(name)
    if model:
        return model
    raise InputError(
        f"There are no figures for the GPU '{name}'. Give its --gpu-memory and --tflops, or choose from: "
        f"{', '.join(model.name for model in MODELS)}."
    )
