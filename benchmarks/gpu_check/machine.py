"""The check's first step finds out what the machine is. Run as a module, this prints what torch sees."""

import contextlib
import json
import os
import platform
import re
import subprocess
from dataclasses import replace
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

from benchmarks.gpu_check.steps import Step

_LIBRARIES = ("torch", "triton", "transformers", "diffusers", "lerobot", "av", "torchcodec", "numpy")
_PROBE = Step("machine", "correctness", ("-m", "benchmarks.gpu_check.machine"))
_PROBE_SECONDS, _DRIVER_SECONDS = 90, 15


def examine(runner):
    """The function returns the step's outcome and the facts. A GPU that torch cannot use is a failure."""
    cards, outcome = driver_cards(), runner.one(_PROBE, _PROBE_SECONDS)
    facts = {"versions": versions()} | outcome.figures | {"cards": cards}
    if cards and outcome.status == "passed" and not (runner.rehearsal or facts["accelerators"]):
        cause = "The driver lists a GPU that torch cannot use. `embodia doctor` gives the cause and the fix."
        outcome = replace(outcome, status="failed", summary=cause)
    return outcome, facts


def driver_cards():
    """NVIDIA's driver gives a line for each card, also when torch cannot use it."""
    query = [
        "nvidia-smi",
        "--query-gpu=name,memory.total,memory.used,driver_version",
        "--format=csv,noheader",
    ]
    try:
        found = subprocess.run(query, capture_output=True, text=True, check=True, timeout=_DRIVER_SECONDS)
    except (OSError, subprocess.SubprocessError):
        return []
    rows = [line.split(", ") for line in found.stdout.splitlines()]
    return ["{}, {} with {} in use, driver {}".format(*row) for row in rows if len(row) == 4]


def versions():
    found = dict.fromkeys(_LIBRARIES)
    for name in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def describe(facts):
    processor = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M)
    cores, memory = len(os.sched_getaffinity(0)), os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    packages = ", ".join(f"{name} {version or 'absent'}" for name, version in facts["versions"].items())
    return {
        "Date": f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        "Embodia": facts.get("embodia", "unknown"),
        "Machine": f"{processor[1] if processor else platform.machine()}, {cores} cores, "
        f"{memory / 2**30:.0f} GiB, {platform.platform()}",
        "GPU and driver": "; ".join(facts["cards"]) or "nvidia-smi lists none",
        "Torch uses": "; ".join(facts.get("accelerators") or ["the CPU"]),
        "Torch's build": facts.get("build", "unknown"),
        "Versions": f"Python {platform.python_version()}, {packages}",
    }


def caveats(facts, timed):
    notes = []
    if not facts.get("accelerators"):
        notes.append("This ran on a CPU at small sizes. It tests the check, and says nothing about a GPU.")
    if timed and not facts["versions"]["torchcodec"]:
        notes.append(
            "Without torchcodec LeRobot decodes with PyAV, which is slower than its default. "
            "That favours Embodia in `libero`, `droid` and `loader`."
        )
    return notes


def probe():
    import torch

    from embodia.platform.code import code_version

    names = []
    if device := torch.accelerator.current_accelerator(check_available=True):
        # A build without kernels for this card is available all the same, and fails here.
        torch.ones(1, device=device).add(1).item()
        name = getattr(torch.get_device_module(device), "get_device_name", lambda _: device.type)
        names = [name(index) for index in range(torch.accelerator.device_count())]
    build = f"{torch.__version__}, CUDA {torch.version.cuda or 'absent'}"
    if names and torch.backends.cudnn.is_available():
        build += f", cuDNN {torch.backends.cudnn.version()}"
    return {"versions": versions(), "embodia": code_version(), "build": build, "accelerators": names}


if __name__ == "__main__":
    print(json.dumps(probe()))
