"""This module holds the training loop, which each rank runs."""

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
from embodia.training.source import Stopped
from embodia.training.trainer import Trainer
from embodia.training.unreadable import UnreadableSample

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
    resume, damage_causes = latest_intact(job.run)
    start_step = resume.step if resume else 0
    reporter = Reporter(job, start_step)
    for cause in damage_causes:
        job.report("damaged", cause=cause, step=start_step)
    trainer = build_trainer(job, layout, resume)
    with closing(trainer):
        reporter.started(trainer)
        if job.recipe.save_untrained and resume is None:
            trainer.save()
        try:
            _take_steps(job, trainer, reporter, start_step)
        except UnreadableSample as error:
            # A source's own state has moved on into the step that was given up.
            _save_last_step(trainer, reporter, can_resume=not trainer.source.state_dict())
            kept = f"its checkpoint of step {trainer.saved_step}" if trainer.saved_step else "the start"
            raise InputError(f"{error} Then repeat this command: training goes on from {kept}.") from error
        except Stopped as stopped:
            _save_last_step(trainer, reporter)
            if stopped.error:
                raise stopped.error from None
            if trainer.saved_step:
                job.report("stopped", step=trainer.saved_step)
        else:
            _finish_saving(trainer)


def _save_last_step(trainer: Trainer, reporter: Reporter, can_resume: bool = True) -> None:
    """Save the last whole step, after the ranks have given up on the data that comes next."""
    reporter.flush()
    if can_resume and trainer.optimizer.done > (trainer.saved_step or 0):
        trainer.save()
    _finish_saving(trainer)


def _finish_saving(trainer: Trainer) -> None:
    with trainer.groups.long_timeout():
        trainer.saver.close()


def _take_steps(job: TrainJob, trainer: Trainer, reporter: Reporter, start_step: int) -> None:
    """Train from `start_step` to the recipe's last step, or until some rank is asked to stop."""
    recipe = job.recipe
    skipped_in_a_row = 0
    for step in range(start_step + 1, recipe.steps + 1):
        metrics = trainer.step()
        if step == start_step + 1:
            reporter.first_step(step)
            trainer.groups.set_timeout(recipe.collective_timeout)
        else:
            reporter.watch_loader(metrics)

        if math.isfinite(metrics["gradient_norm"]):
            skipped_in_a_row = 0
        else:
            skipped_in_a_row += 1
            job.report("skipped", step=step)
            _refuse_divergence(job, step, skipped_in_a_row)

        asked_to_stop = termination.asked() or reporter.asked_to_stop()
        stopping, still_writing = _on_any_rank(asked_to_stop, trainer.saver.writing)
        if not still_writing:
            trainer.saver.commit()

        checkpoint_due = recipe.saves_at(step)
        saving = checkpoint_due or stopping
        try:
            # Step 1 is scored too, so that unreadable held-out episodes are found at the start.
            if (checkpoint_due or step == 1) and not stopping:
                metrics |= trainer.measure_held_out()
        except (UnreadableSample, Stopped):
            reporter.metrics(metrics, urgent=True)
            raise
        reporter.metrics(metrics, urgent=saving)
        if saving:
            trainer.save()
        if stopping:
            job.report("stopped", step=step)
            return


def _refuse_divergence(job: TrainJob, step: int, skipped_in_a_row: int) -> None:
    if skipped_in_a_row == min(_MOST_SKIPPED_IN_A_ROW, job.recipe.steps):
        raise InputError(
            f"Training in {job.run} diverged: {skipped_in_a_row} gradients in a row, up to step {step}, were "
            "not finite. Start a new run from a checkpoint with --model, and a lower optimizer.lr."
        )


def _on_any_rank(*flags: bool) -> list[bool]:
    """Tell, for each flag, whether some rank has set it. All of them share one collective."""
    counts = torch.tensor(flags, dtype=torch.int32, device=devices.current())
    dist.all_reduce(counts)
    return counts.bool().tolist()
