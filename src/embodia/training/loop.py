"""What each rank runs."""

import math
import time
from collections import Counter
from contextlib import closing

from embodia.errors import InputError
from embodia.training.job import Job
from embodia.training.trainer import Trainer

_MOST_SKIPPED_IN_A_ROW = 100  # as in NVIDIA's recipes


def train(job: Job) -> None:
    """It needs a process group, and nothing else of whatever launched it."""
    recipe, trainer = job.recipe, Trainer(job)
    leads, first, skipped = trainer.rank == 0, trainer.optimizer.done + 1, 0
    with closing(trainer.loads):
        if leads:
            job.events.append(_started(trainer))
        if recipe.save_untrained and job.resume is None:
            trainer.save(job)
        for step in range(first, recipe.steps + 1):
            measured = trainer.step()
            skipped = 0 if math.isfinite(measured["gradient_norm"]) else skipped + 1
            if skipped == min(_MOST_SKIPPED_IN_A_ROW, recipe.steps):
                raise InputError(
                    f"Training in {job.run} diverged: {skipped} gradients in a row, up to step {step}, were "
                    "not finite. Start a new run from a checkpoint with --model, and a lower optimizer.lr."
                )
            if leads and step == first:
                job.events.append(
                    {"event": "first_step", "seconds_to_first_step": time.time() - job.asked_at}
                )
            if leads and skipped:
                job.events.append({"event": "skipped", "step": step})
            saves = step % recipe.save_every == 0 or step == recipe.steps
            if saves or step == 1:  # if the held-out episodes cannot be read, no work is lost to it
                measured |= trainer.measure_held_out()
            if leads:
                job.metrics.append({name: v if math.isfinite(v) else None for name, v in measured.items()})
            if saves:
                trainer.save(job)


def _started(trainer: Trainer) -> dict[str, object]:
    return {
        "event": "started",
        "step": trainer.optimizer.done,
        "ranks": trainer.ranks,
        "device": trainer.device.type,
        "compiled": trainer.compiled,
        "missing_compiler": trainer.missing_compiler,
        "blocks_by_recomputation": Counter(trainer.recompute),
        "may_not_fit": trainer.may_not_fit,
        "trainable_tensors": len(trainer.optimizer.parameters),
        "trainable_parameters": sum(parameter.numel() for parameter in trainer.optimizer.parameters.values()),
    }
