"""This module lists the probes that `doctor` runs, each with the fix for its failure.

A probe returns a sentence about what it found, or raises. Probes import their heavy libraries themselves,
because each runs in a process of its own.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass

from embodia.errors import Absent, InputError
from embodia.platform import plugins
from embodia.tools.doctor import compute, services, simulation, storage


@dataclass(frozen=True)
class Probe:
    """A probe tries one part of the installation."""

    run: Callable[[], str]
    fix: str  # for a crash, a hang, or an error that does not bring its own


_BUILT_IN = {
    "accelerators": Probe(
        compute.probe_accelerators,
        "Check the driver with nvidia-smi or rocm-smi, and install the build of torch that suits it.",
    ),
    "compiler": Probe(compute.probe_compiler, "Install torch again."),
    "collectives": Probe(
        compute.probe_collectives,
        "Check GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME, and give a container --ipc=host. With GPUs, "
        "try NCCL_P2P_DISABLE=1: if that helps, turn off ACS or the IOMMU.",
    ),
    "vulkan": Probe(
        simulation.probe_vulkan, f"To install a driver, run: {sys.executable} -m embodia.simulators.vulkan"
    ),
    "codecs": Probe(
        storage.probe_codecs, "Install PyAV's own build: pip install --force-reinstall --only-binary av av"
    ),
    "ray": Probe(
        services.probe_ray,
        "With RAY_ADDRESS, check it and RAY_AUTH_TOKEN, and that every node has this Python and Embodia. "
        "Without it, free some cores and memory.",
    ),
    "mlflow": Probe(
        services.probe_mlflow, "Check MLFLOW_TRACKING_URI, or set EMBODIA_HOME to a local folder of yours."
    ),
    "storage": Probe(
        storage.probe_storage,
        "Set EMBODIA_HOME to a folder that you may write to, on a disk with file locks.",
    ),
    "disk": Probe(storage.probe_disk, "Check that this folder, EMBODIA_HOME and TMPDIR are mounted."),
}


def probes() -> dict[str, Probe]:
    """Return every probe by name: those of the machine, and then those that the simulators bring."""
    of_simulators = {
        name: Probe(
            simulator.check_installation, f"Finish installing {name}, until one of its own tasks runs."
        )
        for name, simulator in plugins.load_all("simulators").items()
        if hasattr(simulator, "check_installation")
    }
    return _BUILT_IN | of_simulators


def outcome(name: str) -> tuple[str, str]:
    """Run a probe in this process, and return its status (ok, absent or failed) and the details."""
    try:
        return "ok", probes()[name].run()
    except Absent as absent:
        return "absent", str(absent)
    except InputError as error:
        return "failed", str(error)
    except Exception as error:
        last_line = str(error).strip().rpartition("\n")[2]
        cause = last_line or type(error).__name__
        return "failed", f"{cause.rstrip('.')}. {probes()[name].fix}"
