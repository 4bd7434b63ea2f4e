"""Checks of this machine, and of a model's weights, each with the fix for its failure."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from embodia import checkpoints
from embodia.errors import InputError
from embodia.platform import devices
from embodia.policies.base_model import BaseModel
from embodia.policies.cosmos3 import reference
from embodia.policies.cosmos3.define import MODEL_FILES
from embodia.simulators import vulkan

_TOLERANCE = 1e-3  # fp32 rounding over 64 layers stays well below it, and a wrong formula does not


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str


def check_machine() -> Iterator[Check]:
    device = devices.current()
    yield Check("device", True, f"training would run on {device.type}")
    missing = devices.missing_compiler(device)
    yield Check(
        "compiler", not missing, f"install a {missing}, or training runs eagerly" if missing else "found"
    )
    try:
        vulkan.select()
        yield Check("vulkan", True, "the simulator has a driver")
    except InputError as error:
        yield Check("vulkan", False, str(error))


def check_model(model: str) -> Iterator[Check]:
    """Of a checkpoint, the base model is checked."""
    is_ours = checkpoints.holds_checkpoints(Path(model).expanduser())
    base = checkpoints.find(model)[-1].spec.base if is_ours else BaseModel.find(model, MODEL_FILES)
    for output, difference in reference.compare(base.folder(), devices.current()).items():
        ok = difference <= _TOLERANCE
        verdict = (
            "" if ok else ". Do not train on this model; please report it with its transformer/config.json"
        )
        yield Check(output, ok, f"differs from diffusers by {difference:.1e} of the largest value{verdict}")
