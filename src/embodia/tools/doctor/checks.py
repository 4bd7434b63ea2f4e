"""Checks of this machine, and of a model's weights, each with the fix for its failure."""

import contextlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

from embodia.platform.redaction import redacted
from embodia.platform.storage.files import location
from embodia.tools.doctor.probes import PROBES

_TOLERANCE = 1e-3  # fp32 rounding over 64 layers stays well below it, and a wrong formula does not
_PATIENCE = 180  # seconds for one check
_SECONDS_TO_CLEAN_UP = 5
_TRAINING_PATH = {  # each check's reference, and the way around its failure
    "bfloat16": ("float32", "Train with --set precision=float32, and please report it"),
    "packing": ("float32", "Try another release of torch, and please report it"),
    "compiled": ("float32", "Train with --set compile=false, and please report it"),
    "compiled-vae": ("the eager VAE", "Train with --set compile=false, and please report it"),
}


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["ok", "absent", "failed"]  # what is absent is optional
    detail: str  # of a failure, it ends with the fix

    @property
    def ok(self) -> bool:
        return self.status != "failed"


def check_machine() -> Iterator[Check]:
    return map(check, PROBES)


def check(name: str, patience: float = _PATIENCE) -> Check:
    """In a process of its own, because a bad driver crashes or hangs whatever touches it."""
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+", errors="replace") as log:
        answer = Path(folder, "answer.json")
        command = [sys.executable, "-P", "-m", __package__, name, str(answer)]
        probe = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            probe.wait(patience)
            log.seek(0)
            last_words = log.read().strip().rpartition("\n")[2][:300]
            cause = f"The check ended with status {probe.returncode} ({last_words or 'no message'})."
        except subprocess.TimeoutExpired:
            cause = f"There was no answer in {patience:g} s."
        except KeyboardInterrupt:  # it got that too
            with contextlib.suppress(subprocess.TimeoutExpired):
                probe.wait(_SECONDS_TO_CLEAN_UP)
            raise
        finally:
            _end(probe)
        if not answer.exists():
            return Check(name, "failed", redacted(f"{cause} {PROBES[name].fix}"))
        return Check(name, *redacted(json.loads(answer.read_text())))


def _end(probe: subprocess.Popen) -> None:
    if probe.poll() is None:
        for process in [*psutil.Process(probe.pid).children(recursive=True), probe]:
            with contextlib.suppress(psutil.Error):
                process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # a hung driver or mount outlasts a kill
            probe.wait(_SECONDS_TO_CLEAN_UP)


def check_model(model: str) -> Iterator[Check]:
    """Check a model, or a checkpoint's base, against diffusers, and then the kernels that train it."""
    from embodia import checkpoints
    from embodia.platform import devices, drivers
    from embodia.policies.base_model import BaseModelRef
    from embodia.policies.cosmos3.define import MODEL_FILES
    from embodia.policies.cosmos3.interop import reference

    drivers.refuse_unusable_gpu()
    is_ours = checkpoints.holds_checkpoints(location(model))
    base = checkpoints.find(model)[-1].spec.base if is_ours else BaseModelRef.find(model, MODEL_FILES)
    for output, difference in reference.compare(base.folder(), devices.current()).items():
        detail = f"differs from diffusers by {difference:.1e} of the largest value"
        if difference <= _TOLERANCE:
            yield Check(output, "ok", detail)
        else:
            fix = "Do not train on this model; please report it with its transformer/config.json"
            yield Check(output, "failed", f"{detail}. {fix}")
    yield from _check_training_path(base.folder())


def _check_training_path(folder: Path) -> Iterator[Check]:
    import torch

    from embodia.platform import compiling, devices
    from embodia.policies.cosmos3.interop import training_path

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
