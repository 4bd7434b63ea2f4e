"""This module finds out whether torch.compile works here, by compiling something."""

import logging
import os
import shutil
import warnings
from functools import cache

import torch
from torch import Tensor


def missing_compiler(device: torch.device) -> str | None:
    """Name the compiler that torch.compile needs for `device`, if it is not installed."""
    if device.type == "cpu":
        return None if shutil.which(os.environ.get("CXX", "g++")) else "C++ compiler"
    return None if any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))) else "C compiler"


def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    """Say in a sentence why code in `dtype` cannot be compiled for `device`, or return None if it can."""
    for switch in ("TORCH_COMPILE_DISABLE", "TORCHDYNAMO_DISABLE"):
        if os.environ.get(switch) == "1":
            return f"{switch} is set."
    if missing := missing_compiler(device):
        return f"No {missing} was found (g++ brings one)."
    return _try_compiling(device, dtype)


def _norm(x: Tensor) -> tuple[Tensor, bool]:
    return x * x.square().mean(-1, keepdim=True).rsqrt(), torch.compiler.is_compiling()


@cache
def _try_compiling(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type == "cpu":  # compiling would warn that there is no CUDA
        logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
    x = torch.linspace(1, 2, 256, device=device).view(4, 64)
    failed = f"torch.compile failed in {str(dtype).removeprefix('torch.')} on {device.type}"
    try:
        with warnings.catch_warnings(action="ignore"):
            result, was_compiled = torch.compile(_norm, fullgraph=True)(x.to(dtype))
    except Exception as error:  # Dynamo, Inductor, Triton and the C compiler each have errors of their own
        lines = str(error).strip().splitlines() or [type(error).__name__]
        cause = next((line for line in lines if "error:" in line), lines[0]).strip()[:200]
        # Triton lets the C compiler print its own complaint, and reports only the exit status.
        needs_headers = "Python.h" in str(error) or "exit status" in cause
        return (
            f"{failed} ({cause})."
            + " Check that Python's headers (python3-dev) are installed." * needs_headers
        )
    if not was_compiled:
        return f"{failed}: it left a test function uncompiled."
    if not torch.allclose(result.float(), _norm(x)[0], rtol=0.02):
        return f"{failed}: a test function gave wrong values."
    return None
