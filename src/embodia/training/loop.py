"""What each rank runs."""

import math
import socket
import time
from contextlib import closing
from typing import Any

import torch
import torch.distributed as dist

from embodia.checkpoints.resuming import latest_intact
from embodia.errors import InputError
from embodia.platform import termination
from embodia.training import plan
from embodia.training.job import Job
from embodia.training.trainer import Trainer, choose_layout

_MOST_SKIPPED_IN_A_ROW = 100  # as in NVIDIA's recipes


def train(job: Job) -> None:
    """It needs a process group, and nothing else of whatever launched it."""
    recipe, layout, leads = job.recipe, choose_layout(job), dist.get_rank() == 0
    resume, damaged = latest_intact(job.run)
    done, skipped = resume.step if resume else 0, 0

    def note(event: str, **details: Any) -> None:
        if leads:
            job.events.append({"event": event, "time": round(time.time(), 1), **details})

    if leads:  # the steps after the checkpoint are about to be taken again
        job.metrics.rewrite([row for row in job.metrics.unread() if row["step"] <= done])
    for cause in damaged:
        note("damaged", cause=cause, step=done)
    trainer = Trainer(job, layout, resume)
    with closing(trainer.loads):
        note("started", **_about(trainer))
        if recipe.save_untrained and resume is None:
            trainer.save()
        for step in range(done + 1, recipe.steps + 1):
            measured = trainer.step()
            if step == done + 1:
                seconds = time.time() - job.asked_at
                note(
                    "first_step",
                    step=step,
                    **{f"seconds_to_{'recover' if job.recovers else 'first_step'}": seconds},
                )
            skipped = 0 if math.isfinite(measured["gradient_norm"]) else skipped + 1
            if skipped == min(_MOST_SKIPPED_IN_A_ROW, recipe.steps):
                raise InputError(
                    f"Training in {job.run} diverged: {skipped} gradients in a row, up to step {step}, were "
                    "not finite. Start a new run from a checkpoint with --model, and a lower optimizer.lr."
                )
            if skipped:
                note("skipped", step=step)
            stops, writes = _any(
                trainer, termination.asked() or (leads and job.stop_request.exists()), trainer.saver.writing
            )
            if not writes:
                trainer.saver.commit()
            saves = step % recipe.save_every == 0 or step == recipe.steps
            if (saves or step == 1) and not stops:  # at step 1, unreadable held-out episodes lose no work
                measured |= trainer.measure_held_out()
            if leads:
                job.metrics.append({name: v if math.isfinite(v) else None for name, v in measured.items()})
            if saves or stops:
                trainer.save()
            if stops:
                note("stopped", step=step)
                break
            if step == done + 1:
                trainer.groups.set_timeout(recipe.collective_timeout)
        trainer.saver.close()


def _any(trainer: Trainer, *flags: bool) -> list[bool]:
    """Whether each is true on some rank."""
    votes = torch.tensor(flags, dtype=torch.int32, device=trainer.device)
    dist.all_reduce(votes)
    return votes.bool().tolist()


def _about(trainer: Trainer) -> dict[str, object]:
    job, layout, hosts = trainer.job, trainer.layout, [""] * dist.get_world_size()
    dist.all_gather_object(hosts, socket.gethostname())
    fewest = plan.smallest(job.recipe, job.workload, layout.cluster.per_node, layout.cluster.memory)
    return {
        "step": trainer.optimizer.done,
        "ranks": layout.cluster.ranks,
        "hosts": hosts[:: layout.cluster.per_node],
        "fewest_ranks": min(fewest.ranks if fewest else math.inf, layout.cluster.ranks),
        "device": trainer.device.type,
        "compiled": trainer.compiled,
        "missing_compiler": trainer.missing_compiler,
        "layout": layout.summary(),
        "trainable_tensors": len(trainer.optimizer.parameters),
        "trainable_parameters": sum(parameter.numel() for parameter in trainer.optimizer.parameters.values()),
    }
