"""What each rank runs."""

import math
from contextlib import closing

import torch
import torch.distributed as dist

from embodia.checkpoints.resuming import latest_intact
from embodia.errors import InputError
from embodia.platform import devices
from embodia.platform.cluster import termination
from embodia.training import out_of_memory
from embodia.training.job import TrainJob
from embodia.training.layout import Layout
from embodia.training.reporting import Reporter
from embodia.training.setup import build_trainer, choose_layout, settle_compiling

_MOST_SKIPPED_IN_A_ROW = 100  # as in NVIDIA's recipes


def train(job: TrainJob) -> None:
    """Train on this rank, from the latest intact checkpoint. Initialise `torch.distributed` first."""
    job = settle_compiling(job)
    layout = choose_layout(job)
    try:
        _train(job, layout)
    except RuntimeError as error:
        if out_of_memory.caused(error):
            raise out_of_memory.lower_limit(job, layout) from error
        raise


def _train(job: TrainJob, layout: Layout) -> None:
    recipe = job.recipe
    resume, damaged = latest_intact(job.run)
    done, skipped = resume.step if resume else 0, 0
    report = Reporter(job, done)
    for cause in damaged:
        report.event("damaged", cause=cause, step=done)
    trainer = build_trainer(job, layout, resume)
    with closing(trainer):
        report.started(trainer)
        if recipe.save_untrained and resume is None:
            trainer.save()
        for step in range(done + 1, recipe.steps + 1):
            measured = trainer.step()
            if step == done + 1:
                report.first_step(step)
                trainer.groups.set_timeout(recipe.collective_timeout)
            else:
                report.watch_loader(measured)
            skipped = 0 if math.isfinite(measured["gradient_norm"]) else skipped + 1
            if skipped:
                report.event("skipped", step=step)
            if skipped == min(_MOST_SKIPPED_IN_A_ROW, recipe.steps):
                raise InputError(
                    f"Training in {job.run} diverged: {skipped} gradients in a row, up to step {step}, were "
                    "not finite. Start a new run from a checkpoint with --model, and a lower optimizer.lr."
                )
            stops, writing = _on_any_rank(
                termination.asked() or report.asked_to_stop(), trainer.saver.writing
            )
            if not writing:
                trainer.saver.commit()
            saves = step % recipe.save_every == 0 or step == recipe.steps
            if (saves or step == 1) and not stops:  # at step 1, unreadable held-out episodes lose no work
                measured |= trainer.measure_held_out()
            report.metrics(measured, urgent=saves or stops)
            if saves or stops:
                trainer.save()
            if stops:
                report.event("stopped", step=step)
                break
        with trainer.groups.patient():
            trainer.saver.close()


def _on_any_rank(*flags: bool) -> list[bool]:
    votes = torch.tensor(flags, dtype=torch.int32, device=devices.current())
    dist.all_reduce(votes)
    return votes.bool().tolist()
