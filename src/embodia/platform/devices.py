"""The accelerator, whoever made it, or else the CPU."""

import gc
import os
import resource
import time
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist

from embodia.errors import InputError
from embodia.platform import gpu_models, host_memory

# How long ranks wait for each other until the first step, while they download, load and compile.
START_TIMEOUT = timedelta(minutes=20)
FIX_FOR_BUILD = (
    "Install a build of torch that suits the driver and the card (`make setup TORCH=auto` chooses one), or "
    'update the driver. To use the CPU on purpose, set CUDA_VISIBLE_DEVICES="".'
)


def kind() -> torch.device:
    """Without an index, which would take some of the device's memory to learn."""
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def current() -> torch.device:
    if kind().type == "cpu":
        return kind()
    return torch.device(kind().type, torch.accelerator.current_device_index())


def why_unavailable() -> str:
    """Say why torch finds no GPU on a machine that has one."""
    if not (torch.version.cuda or torch.version.hip):
        return "this build is for the CPU only"
    platform = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    build = f"this build is for {platform}"
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        return f'{build}, and reports "{_first_sentence(error)}"'
    return build


def _first_sentence(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")


def refuse_missing_kernels(device: torch.device) -> None:
    """Raise if torch finds `device` and has no code for it, as with a card that is too old or too new."""
    try:
        torch.ones(8, device=device).sum().item()
    except RuntimeError as error:
        cause = _first_sentence(error)
        fix = "End the other programs that use it." if "memory" in cause or "busy" in cause else FIX_FOR_BUILD
        raise InputError(f"torch {torch.__version__} cannot compute on {device}: {cause}. {fix}") from error


def take_own() -> None:
    """Makes this rank's accelerator the current one. That holds for one thread."""
    if torch.accelerator.is_available() and "LOCAL_RANK" in os.environ:
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]) % torch.accelerator.device_count())


def join_ranks(**rendezvous: Any) -> None:
    """Joins the process group, with the back end of the accelerator's maker."""
    if kind().type == "cuda" and not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        # Prompts' lengths fragment memory. CUDA may have started, so a variable would come too late.
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    take_own()
    device = current()
    refuse_missing_kernels(device)
    backend, bound = dist.get_default_backend_for_device(device), None if device.type == "cpu" else device
    dist.init_process_group(backend, timeout=START_TIMEOUT, device_id=bound, **rendezvous)


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Through pinned memory, so that the host need not wait for the device."""
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def has_ragged_attention(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether there is a flash kernel for sequences of different lengths."""
    half = dtype in (torch.bfloat16, torch.float16)
    return half and device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


class Stopwatch:
    """Adds up the time that the device spends between each `start` and `stop`. Only `read` waits for it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._marks: list[Any] = []

    def start(self, *_: Any) -> None:
        if self._device.type == "cpu":
            self._marks.append(time.perf_counter())
        else:
            self._marks.append(torch.Event(self._device, enable_timing=True))
            self._marks[-1].record()

    stop = start

    def read(self) -> float:
        """Seconds since the last reading."""
        synchronize(self._device)
        spans, self._marks = zip(self._marks[::2], self._marks[1::2], strict=True), []
        return sum(b - a if self._device.type == "cpu" else a.elapsed_time(b) / 1000 for a, b in spans)


def memory(device: torch.device) -> int:
    if device.type == "cpu":
        return psutil.virtual_memory().total
    return torch.accelerator.get_memory_info(device)[1]


def free_memory(device: torch.device) -> int:
    """Return the bytes that this process could still take, those in its allocator's cache included."""
    if device.type == "cpu":
        return psutil.virtual_memory().available
    cached = torch.accelerator.memory_reserved(device) - torch.accelerator.memory_allocated(device)
    return torch.accelerator.get_memory_info(device)[0] + cached


def release_memory() -> None:
    """Give the memory of tensors that are no longer used back to the system."""
    gc.collect()  # FSDP2's hooks form cycles
    if torch.accelerator.is_available():
        torch.accelerator.empty_cache()
        torch.accelerator.reset_peak_memory_stats()
    else:
        host_memory.give_back()


def accelerator_sizes() -> list[int]:
    """The memory of each of this machine's accelerators. Unlike `memory`, it takes none of it."""
    describe = getattr(torch.get_device_module(kind()), "get_device_properties", None)
    return [describe(n).total_memory for n in range(torch.accelerator.device_count())] if describe else []


def peak_memory(device: torch.device) -> int:
    """The most bytes held so far: in tensors on an accelerator, by the whole process on the CPU."""
    if device.type == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return torch.accelerator.max_memory_allocated(device)


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """What MFU is a share of: the published peak where we know it, and otherwise a measured one."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" and dtype == torch.bfloat16 else ""
    model = gpu_models.find(name)
    return model.tflops * 1e12 if model else measure_flops(device, dtype)


def measure_flops(device: torch.device, dtype: torch.dtype, seconds: float = 0.2) -> float:
    """The best rate of a large matrix product."""
    size = 8192 if device.type != "cpu" else 1024 if dtype == torch.float32 else 512
    left, right = torch.randn(2, size, size, device=device, dtype=dtype)
    best, end = float("inf"), time.perf_counter() + seconds
    for attempt in range(1000):
        synchronize(device)
        start = time.perf_counter()
        left @ right
        synchronize(device)
        best = min(best, time.perf_counter() - start)
        if attempt and time.perf_counter() > end:
            break
    return 2 * size**3 / best
