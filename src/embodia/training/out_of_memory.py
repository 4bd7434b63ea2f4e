"""This module lets a run recover from a lack of memory.

The rank that ran out leaves a lower limit in the run's folder, which the next attempt's plan obeys.
"""

from dataclasses import replace
from pathlib import Path

from embodia.errors import InputError, Unfinished
from embodia.platform.storage.files import read_json, write_json
from embodia.training.estimate import layouts
from embodia.training.estimate.memory import GIB, peak_bytes
from embodia.training.job import TrainJob
from embodia.training.layout import Layout

_SHARE_FOR_NEXT_PLAN = 0.85
# Besides torch's allocators, cuBLAS, cuDNN and the compiler report a lack, each in a plain RuntimeError.
_SIGNS = ("out of memory", "can't allocate memory", "ALLOC_FAILED", "OutOfMemoryError")


class OutOfMemory(Unfinished):
    """A rank ran out of memory, and there is a leaner layout to try."""


def caused(error: RuntimeError) -> bool:
    """Tell whether a lack of memory caused `error`."""
    return any(sign in f"{type(error).__name__}: {error}" for sign in _SIGNS)


def lower_limit(job: TrainJob, layout: Layout) -> Exception:
    """Record that `layout` took too much memory, and return the error to raise."""
    recipe = job.recipe
    planned = peak_bytes(recipe, job.workload, layout)
    leanest = layouts.choose(recipe, job.workload, replace(layout.cluster, memory=0))
    least = peak_bytes(recipe, job.workload, leanest)
    problem = f"A rank ran out of memory with a plan of {planned / GIB:.3g} GiB"
    if least >= planned:
        return InputError(
            f"{problem}, and no layout needs less. End other programs on the GPU, use more GPUs, or shrink "
            f"the pictures or the chunk{layouts.advice_to_use_auto(recipe)}."
        )
    lower = max(round(_SHARE_FOR_NEXT_PLAN * planned), least)
    write_json(_limit_file(job), {"bytes": lower})
    return OutOfMemory(
        f"{problem}. The next start plans for {lower / GIB:.3g} GiB, which the key `memory_gib` can make "
        "last."
    )


def limit(job: TrainJob) -> float:
    """Return the bytes that a rank may plan for after this command's earlier failures."""
    file = _limit_file(job)
    return read_json(file)["bytes"] if file.exists() else float("inf")


def forget(job: TrainJob) -> None:
    """Drop an earlier command's limit, as what took the memory then may be gone."""
    _limit_file(job).unlink(missing_ok=True)


def _limit_file(job: TrainJob) -> Path:
    return job.run / ".memory-limit.json"
