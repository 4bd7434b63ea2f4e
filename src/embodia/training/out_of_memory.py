"""A rank that runs out of memory leaves a lower limit in the run's folder, which the next plan obeys."""

from dataclasses import replace
from pathlib import Path

from embodia.errors import InputError, Unfinished
from embodia.platform.storage.files import read_json, write_json
from embodia.training.estimate import layouts
from embodia.training.estimate.memory import peak_bytes
from embodia.training.job import TrainJob
from embodia.training.layout import Layout

_SHARE_FOR_NEXT_PLAN = 0.85
# Besides torch's allocators, cuBLAS, cuDNN and the compiler report it, each in a plain RuntimeError.
_SIGNS = ("out of memory", "can't allocate memory", "ALLOC_FAILED", "OutOfMemoryError")


class OutOfMemory(Unfinished):
    """A rank ran out of memory, and there is a leaner layout to try."""


def caused(error: RuntimeError) -> bool:
    """Tell whether a lack of memory caused `error`."""
    return any(sign in f"{type(error).__name__}: {error}" for sign in _SIGNS)


def lower_limit(job: TrainJob, layout: Layout) -> Exception:
    """Record that `layout` took too much memory, and return the error to raise."""
    recipe, work = job.recipe, job.workload
    planned = peak_bytes(recipe, work, layout)
    least = peak_bytes(recipe, work, layouts.choose(recipe, work, replace(layout.cluster, memory=0)))
    what = f"A rank ran out of memory with a plan of {planned / 2**30:.3g} GiB"
    if least >= planned:
        fixed = (recipe.micro_batch, recipe.shard, recipe.recompute) != ("auto",) * 3
        return InputError(
            f"{what}, and no layout needs less. End other programs on the GPU, use more GPUs, or shrink the "
            f"pictures or the chunk{'; or set `micro_batch`, `shard` and `recompute` to auto' * fixed}."
        )
    lower = max(round(_SHARE_FOR_NEXT_PLAN * planned), least)
    write_json(_file(job), {"bytes": lower})
    return OutOfMemory(
        f"{what}. The next start plans for {lower / 2**30:.3g} GiB, which the key `memory_gib` can make last."
    )


def limit(job: TrainJob) -> float:
    """Return the bytes that a rank may plan for after this command's earlier failures."""
    return read_json(_file(job))["bytes"] if _file(job).exists() else float("inf")


def forget(job: TrainJob) -> None:
    """Drop an earlier command's limit, as what took the memory then may be gone."""
    _file(job).unlink(missing_ok=True)


def _file(job: TrainJob) -> Path:
    return job.run / ".memory-limit.json"
