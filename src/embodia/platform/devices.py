"""This module gives access to the accelerator, whoever made it, or else to the CPU.

No other module may name a maker's device type.
"""

import gc
import os
import resource
import time
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from typing import Any

import psutil
import torch
import torch.distributed as dist

from embodia.errors import InputError
from embodia.platform import gpu_models, host_memory

# Ranks wait this long for each other until the first step, while they download, load and compile.
START_TIMEOUT = timedelta(minutes=20)
FIX_FOR_BUILD = (
    "Install a build of torch that suits the driver and the card (`make setup TORCH=auto` chooses one), or "
    'update the driver. To use the CPU on purpose, set CUDA_VISIBLE_DEVICES="".'
)

_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
_FLASH_CAPABILITY = (8, 0)  # flash attention needs Ampere or newer
_MAX_TIMED_PRODUCTS = 1000


def kind() -> torch.device:
    """Return the type of device to compute on. It has no index, as learning that would take device memory."""
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def current() -> torch.device:
    """Return the device that this thread computes on, with its index if it is an accelerator."""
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
        is_occupied = "memory" in cause or "busy" in cause
        fix = "End the other programs that use it." if is_occupied else FIX_FOR_BUILD
        raise InputError(f"torch {torch.__version__} cannot compute on {device}: {cause}. {fix}") from error


def select_rank_device() -> None:
    """Make this rank's accelerator the current one. That holds only for the calling thread."""
    if torch.accelerator.is_available() and "LOCAL_RANK" in os.environ:
        local_rank = int(os.environ["LOCAL_RANK"])
        torch.accelerator.set_device_index(local_rank % torch.accelerator.device_count())


def join_ranks(**rendezvous: Any) -> None:
    """Join the process group, with the back end of the accelerator's maker.

    `rendezvous` holds the arguments of `init_process_group` that say how the ranks find each other.
    """
    user_configures_allocator = any(variable in os.environ for variable in _ALLOCATOR_VARIABLES)
    if kind().type == "cuda" and not user_configures_allocator:
        from embodia.platform import torch_compat  # not at the top, as it takes seconds to import Dynamo

        # Prompts' lengths fragment memory. CUDA may have started, so a variable would come too late.
        torch_compat.use_expandable_segments()
    select_rank_device()
    device = current()
    refuse_missing_kernels(device)
    backend = dist.get_default_backend_for_device(device)
    device_id = None if device.type == "cpu" else device
    dist.init_process_group(backend, timeout=START_TIMEOUT, device_id=device_id, **rendezvous)


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a tensor to `device` through pinned memory, so that the host need not wait for the device."""
    if device.type == "cpu":
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True)


def inference_dtype(device: torch.device) -> torch.dtype:
    """Return the dtype for a published model that only infers. Most CPUs are slow in bfloat16."""
    return torch.float32 if device.type == "cpu" else torch.bfloat16


def has_ragged_attention(device: torch.device, dtype: torch.dtype) -> bool:
    """Tell whether there is a flash kernel for sequences of different lengths."""
    is_half = dtype in (torch.bfloat16, torch.float16)
    return is_half and device.type == "cuda" and torch.cuda.get_device_capability(device) >= _FLASH_CAPABILITY


def has_graphs(device: torch.device) -> bool:
    """Tell whether `record_graph` works on `device`."""
    return device.type == "cuda"


def record_graph(work: Callable[[], torch.Tensor], share_memory_with: Any) -> tuple[Any, torch.Tensor]:
    """Record the kernels that `work` launches. Return the graph, and the tensor that its `replay` fills.

    `share_memory_with` is None, or another graph that never runs at the same time.
    """
    stream = _recording_stream(current())
    stream.wait_stream(torch.cuda.current_stream())
    # The outer context restores this thread's stream even if the recording fails.
    with torch.cuda.stream(stream):
        work()  # cuBLAS, cuDNN and the compiler cannot set up a thread or a stream while it is recorded
        graph = torch.cuda.CUDAGraph()
        pool = None if share_memory_with is None else share_memory_with.pool()
        with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
            output = work()
    torch.cuda.current_stream().wait_stream(stream)
    return graph, output


@cache  # graphs can share memory only if one stream recorded them
def _recording_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)


def synchronize(device: torch.device) -> None:
    """Wait until the device has finished the work that was queued on it."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


class Stopwatch:
    """A stopwatch adds up the time that the device spends between each `start` and the next `stop`.

    Only `read` waits for the device.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._marks: list[Any] = []  # starts and stops in turn: clock readings on a CPU, and else events

    def start(self, *_: Any) -> None:
        """Mark this point in the device's work. Arguments are ignored, so that it can be a module's hook."""
        if self._device.type == "cpu":
            self._marks.append(time.perf_counter())
        else:
            self._marks.append(torch.Event(self._device, enable_timing=True))
            self._marks[-1].record()

    stop = start

    def read(self) -> float:
        """Return the seconds that were timed since the last reading, and start again from zero."""
        synchronize(self._device)
        spans = zip(self._marks[::2], self._marks[1::2], strict=True)
        self._marks = []
        if self._device.type == "cpu":
            return sum(stop - start for start, stop in spans)
        return sum(start.elapsed_time(stop) / 1000 for start, stop in spans)  # events give milliseconds


def memory(device: torch.device) -> int:
    """Return the device's total memory in bytes."""
    if device.type == "cpu":
        return psutil.virtual_memory().total
    _, total = torch.accelerator.get_memory_info(device)
    return total


def free_memory(device: torch.device) -> int:
    """Return the bytes that this process could still take, those in its allocator's cache included."""
    if device.type == "cpu":
        return psutil.virtual_memory().available
    cached = torch.accelerator.memory_reserved(device) - torch.accelerator.memory_allocated(device)
    free, _ = torch.accelerator.get_memory_info(device)
    return free + cached


def release_memory() -> None:
    """Give the memory of tensors that are no longer used back to the system."""
    gc.collect()  # FSDP2's hooks form cycles
    if torch.accelerator.is_available():
        torch.accelerator.empty_cache()
        torch.accelerator.reset_peak_memory_stats()
    else:
        host_memory.give_back()


def accelerator_sizes() -> list[int]:
    """Return the memory of each of this machine's accelerators in bytes. Unlike `memory`, this takes none."""
    properties_of = getattr(torch.get_device_module(kind()), "get_device_properties", None)
    if not properties_of:
        return []
    return [properties_of(index).total_memory for index in range(torch.accelerator.device_count())]


def peak_memory(device: torch.device) -> int:
    """Return the most bytes held so far: in tensors on an accelerator, by the whole process on the CPU."""
    if device.type == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts in KiB
    return torch.accelerator.max_memory_allocated(device)


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Return the FLOP/s that MFU is a share of: the published peak if we know it, or else a measured one."""
    if device.type == "cuda" and dtype == torch.bfloat16:
        model = gpu_models.find(torch.cuda.get_device_name(device))
        if model:
            return model.tflops * 1e12
    return measure_flops(device, dtype)


def measure_flops(device: torch.device, dtype: torch.dtype, seconds: float = 0.2) -> float:
    """Time a large matrix product again and again for about `seconds`, and return the best FLOP/s."""
    size = _matrix_size(device, dtype)
    left, right = torch.randn(2, size, size, device=device, dtype=dtype)
    best_seconds = float("inf")
    deadline = time.perf_counter() + seconds
    for attempt in range(_MAX_TIMED_PRODUCTS):
        synchronize(device)
        start = time.perf_counter()
        left @ right
        synchronize(device)
        best_seconds = min(best_seconds, time.perf_counter() - start)
        if attempt > 0 and time.perf_counter() > deadline:  # the first attempt includes the warm-up
            break
    return 2 * size**3 / best_seconds


def _matrix_size(device: torch.device, dtype: torch.dtype) -> int:
    """Return a side that keeps the device busy, but not for long. Many CPUs are slow in half precision."""
    if device.type != "cpu":
        return 8192
    return 1024 if dtype == torch.float32 else 512
