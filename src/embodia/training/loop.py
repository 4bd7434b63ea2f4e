"""What each rank runs."""

import math
import time
from collections import Counter
from contextlib import closing

from embodia.checkpoints import saving
from embodia.errors import InputError
from embodia.training.job import Job
from embodia.training.trainer import Trainer


def train(job: Job) -> None:
    """It needs a process group, and nothing else of whatever launched it."""
    recipe, trainer = job.recipe, Trainer(job)
    optimizer, leads, first = trainer.optimizer, trainer.rank == 0, trainer.optimizer.done + 1

    def save() -> None:
        saving.save(
            job.run, optimizer.done, job.spec, recipe.precision, optimizer.parameters, optimizer.state
        )

    if leads:
        job.events.append(_started(trainer))
    if recipe.save_untrained and job.resume is None:
        save()
    with closing(trainer.loads):
        for step in range(first, recipe.steps + 1):
            measured = trainer.step()
            if not math.isfinite(measured["gradient_norm"]):
                raise InputError(
                    f"Training in {job.run} diverged: the gradient of step {step} is not finite. "
                    "The checkpoints so far are sound. Lower optimizer.lr, and look for outliers in the data."
                )
            if leads and step == first:
                job.events.append(
                    {"event": "first_step", "seconds_to_first_step": time.time() - job.asked_at}
                )
            saves = step % recipe.save_every == 0 or step == recipe.steps
            if saves:
                measured |= trainer.measure_held_out()
            if leads:
                job.metrics.append(measured)
            if saves:
                save()


def _started(trainer: Trainer) -> dict[str, object]:
    return {
        "event": "started",
        "step": trainer.optimizer.done,
        "ranks": trainer.ranks,
        "device": trainer.device.type,
        "compiled": trainer.compiled,
        "missing_compiler": trainer.missing_compiler,
        "blocks_by_recomputation": Counter(trainer.recompute),
        "trainable_tensors": len(trainer.optimizer.parameters),
        "trainable_parameters": sum(parameter.numel() for parameter in trainer.optimizer.parameters.values()),
    }
