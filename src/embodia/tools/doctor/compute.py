"""This module probes what training computes with: the accelerators, the compiler and the collectives."""

import os
import tempfile
from pathlib import Path

from embodia.errors import Absent

_GIB = 2**30
_MATRIX_SIZE = 64
_CPU_RANKS = 2
_VALUES_REDUCED = 1 << 20


def probe_accelerators() -> str:
    """Multiply two bfloat16 matrices on each accelerator."""
    import torch

    from embodia.platform import devices, drivers

    drivers.refuse_unusable_gpu()
    kind = devices.kind().type
    if kind == "cpu":
        raise Absent("There is none, so training runs on the CPU, which suits only tiny models.")
    accelerators = [torch.device(kind, index) for index in range(torch.accelerator.device_count())]
    for device in accelerators:
        ones = torch.ones(_MATRIX_SIZE, _MATRIX_SIZE, dtype=torch.bfloat16, device=device)
        if not (ones @ ones == _MATRIX_SIZE).all():
            raise RuntimeError(f"{device} multiplies wrongly")
    smallest_gib = min(map(devices.memory, accelerators)) / _GIB
    return f"{len(accelerators)} x {kind} with {smallest_gib:.0f} GiB compute in bfloat16."


def probe_compiler() -> str:
    """Compile a small function with torch.compile, and check its values."""
    import torch

    from embodia.platform import compiling, devices

    obstacle = compiling.why_cannot_compile(devices.current(), torch.bfloat16)
    if obstacle:
        raise Absent(f"{obstacle} Training runs eagerly, which is slower.")
    return "torch.compile compiled a bfloat16 function, and its values are right."


def probe_collectives() -> str:
    """Run an all-reduce between all accelerators, or on the CPU if there are fewer than two."""
    import torch

    has_accelerator = torch.accelerator.is_available()
    on_devices = has_accelerator and torch.accelerator.device_count() > 1
    ranks = torch.accelerator.device_count() if on_devices else _CPU_RANKS
    start_method = "spawn" if has_accelerator else "fork"  # a driver does not survive a fork
    with tempfile.TemporaryDirectory() as folder:
        rendezvous = Path(folder, "rendezvous").as_uri()
        arguments = (ranks, on_devices, rendezvous)
        torch.multiprocessing.start_processes(_all_reduce, arguments, ranks, start_method=start_method)
    where = "their devices" if on_devices else "the CPU"
    return f"An all-reduce between {ranks} processes on {where} is right."


def _all_reduce(rank: int, ranks: int, on_devices: bool, rendezvous: str) -> None:
    """Take part in the all-reduce as one rank. The ranks contribute 1, 2, 3 and so on."""
    import torch
    import torch.distributed as dist

    from embodia.platform import devices

    os.environ["LOCAL_RANK"] = str(rank)
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, "lo")
    if on_devices:
        devices.join_ranks(init_method=rendezvous, rank=rank, world_size=ranks)
    else:
        dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=ranks)
    values = torch.full((_VALUES_REDUCED,), rank + 1.0, device=devices.current() if on_devices else "cpu")
    dist.all_reduce(values)
    expected_sum = ranks * (ranks + 1) / 2
    if not (values == expected_sum).all():
        raise RuntimeError("an all-reduce gave a wrong sum")
    dist.destroy_process_group()
