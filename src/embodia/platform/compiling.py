"""This module finds out whether torch.compile works here, by compiling something."""

import logging
import os
import shutil
import warnings
from functools import cache

import torch
from torch import Tensor

_MAX_CAUSE_LENGTH = 200  # characters of a compiler's error


def missing_compiler(device: torch.device) -> str | None:
    """Name the compiler that torch.compile needs for `device`, if it is not installed."""
    if device.type == "cpu":
        return None if shutil.which(os.environ.get("CXX", "g++")) else "C++ compiler"
    if shutil.which(os.environ.get("CC", "gcc")) or shutil.which("clang"):
        return None
    return "C compiler"


def why_cannot_compile(device: torch.device, dtype: torch.dtype) -> str | None:
    """Say in a sentence why code in `dtype` cannot be compiled for `device`, or return None if it can."""
    for switch in ("TORCH_COMPILE_DISABLE", "TORCHDYNAMO_DISABLE"):
        if os.environ.get(switch) == "1":
            return f"{switch} is set."
    missing = missing_compiler(device)
    if missing:
        return f"No {missing} was found (g++ brings one)."
    return _try_compiling(device, dtype)


def _rms_norm(x: Tensor) -> tuple[Tensor, bool]:
    """Normalise `x` as a test of the compiler, and tell whether this call was really compiled."""
    normalised = x * x.square().mean(-1, keepdim=True).rsqrt()
    return normalised, torch.compiler.is_compiling()


@cache
def _try_compiling(device: torch.device, dtype: torch.dtype) -> str | None:
    """Compile and run a small function, and say what went wrong, if anything did."""
    if device.type == "cpu":  # compiling would warn that there is no CUDA
        logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
    x = torch.linspace(1, 2, 256, device=device).view(4, 64)
    failed = f"torch.compile failed in {str(dtype).removeprefix('torch.')} on {device.type}"
    try:
        with warnings.catch_warnings(action="ignore"):
            result, was_compiled = torch.compile(_rms_norm, fullgraph=True)(x.to(dtype))
    except Exception as error:  # Dynamo, Inductor, Triton and the C compiler each have errors of their own
        cause = _most_telling_line(error)
        # Triton lets the C compiler print its own complaint, and reports only the exit status.
        if "Python.h" in str(error) or "exit status" in cause:
            return f"{failed} ({cause}). Check that Python's headers (python3-dev) are installed."
        return f"{failed} ({cause})."
    if not was_compiled:
        return f"{failed}: it left a test function uncompiled."
    expected, _ = _rms_norm(x)
    if not torch.allclose(result.float(), expected, rtol=0.02):
        return f"{failed}: a test function gave wrong values."
    return None


def _most_telling_line(error: Exception) -> str:
    """Return the C compiler's own complaint from a long error, or else the error's first line."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    complaint = next((line for line in lines if "error:" in line), lines[0])
    return complaint.strip()[:_MAX_CAUSE_LENGTH]
