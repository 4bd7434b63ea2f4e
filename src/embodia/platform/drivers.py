"""This module refuses a machine whose GPU torch cannot use, where a job would crawl on the CPU unnoticed."""

import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from embodia.errors import InputError

_DEVICE_FILES = Path("/dev")
_QUERY_TIMEOUT_SECONDS = 30
_VISIBILITY_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


def refuse_unusable_gpu(assigned: bool = False) -> None:
    """Raise if this machine has a GPU and torch finds none. It takes none of a GPU's memory.

    `assigned` says that a scheduler gave this process a GPU, so there is one whatever the driver shows.
    """
    if "torch" not in sys.modules and not (assigned or _visible_gpu()):
        return  # a process that only launches others is spared the seconds of importing torch
    import torch

    from embodia.platform import devices

    if torch.accelerator.is_available():
        return
    gpu = _visible_gpu()
    if not gpu and assigned:
        gpu = "Ray counts one"
    if gpu:
        raise InputError(
            f"This machine has a GPU ({gpu}), and torch {torch.__version__} cannot use it: "
            f"{devices.why_unavailable()}. {devices.FIX_FOR_BUILD}"
        )


def assigned_gpu() -> int | None:
    """Return the machine's number of this process's GPU, if a scheduler or the user gave it exactly one."""
    visible = (os.environ.get(variable, "") for variable in _VISIBILITY_VARIABLES)
    return next((int(number) for number in visible if number.isdecimal()), None)


def _visible_gpu() -> str | None:
    """Describe the first GPU that the system shows, unless the user has hidden all of them."""
    if any(os.environ.get(variable) in ("", "-1") for variable in _VISIBILITY_VARIABLES):
        return None
    with suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        result = subprocess.run(
            query, capture_output=True, text=True, check=True, timeout=_QUERY_TIMEOUT_SECONDS
        )
        gpus = result.stdout.strip().splitlines()
        if gpus:
            return gpus[0].replace(", ", " with driver ")
    files = sorted(_DEVICE_FILES.glob("nvidia[0-9]*"))
    # AMD's file also exists for a laptop's integrated graphics, so it counts only beside ROCm.
    if (_DEVICE_FILES / "kfd").exists():
        import torch

        if torch.version.hip or shutil.which("rocm-smi") or shutil.which("amd-smi"):
            files.append(_DEVICE_FILES / "kfd")
    return str(files[0]) if files else None
