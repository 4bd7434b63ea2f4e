"""The train stage: it checks the job, launches the ranks, and relays what they report."""

import math
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import wait
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from embodia import checkpoints
from embodia.datasets.card import Card, load_card
from embodia.datasets.dataset import Dataset
from embodia.datasets.mix import Mix, split
from embodia.errors import InputError
from embodia.pipelines.output import BOOKKEEPING, StageResult, claim
from embodia.platform import progress, ranks, settings, tracking
from embodia.platform.files import Journal
from embodia.policies import PolicySpec
from embodia.training.job import METRICS, Job
from embodia.training.recipe import Recipe

_SECONDS_BETWEEN_RELAYS = 2


def train(
    recipe_name: str | Path,
    data: Sequence[str | Path],
    out: str | Path,
    *,
    card: str | None = None,
    workers: int | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> StageResult:
    asked_at = time.time()
    recipe = settings.load("recipe", recipe_name, Recipe, overrides)
    described = load_card(card) if card else None
    datasets = [Dataset(path, described) for path in data]
    _check_workers(recipe, workers or 1)
    request = recipe.essentials() | {"data fingerprints": [dataset.fingerprint for dataset in datasets]}
    with claim(out, "train", request, work=checkpoints.FOLDER) as out:
        reused = any(checkpoint.step >= recipe.steps for checkpoint in checkpoints.of_run(out))
        if not reused:
            job = replace(plan_job(recipe, datasets, described, out), asked_at=asked_at)
            parameters = recipe.model_dump(mode="json") | {"datasets": job.data, "out": out}
            with tracking.run("train", parameters) as run:
                _check_workers(recipe, workers := ranks.count(workers))
                _launch_and_relay(job, workers, run)
        saved = checkpoints.of_run(out)
        losses = {row["step"]: row["loss"] for row in Journal(out / METRICS).unread()}
        step, paths = saved[-1].step, [str(checkpoint.path) for checkpoint in saved]
        return StageResult(out, reused, {"step": step, "loss": losses.get(step), "checkpoints": paths})


def plan_job(recipe: Recipe, datasets: Sequence[Dataset], card: Card | None, out: Path) -> Job:
    """Whatever can be refused before a rank starts is refused here."""
    training = [split(dataset, recipe.data, recipe.policy.window)[0] for dataset in datasets]
    Mix(training, recipe.data, recipe.seed)
    resume = next(reversed(checkpoints.of_run(out)), None)
    if resume is None:
        spec = recipe.policy.define(_starting_point(recipe), training, out)
    elif resume.can_resume:
        speed = recipe.policy.model_dump(mode="json", include=set(recipe.policy.SPEED_KEYS))
        spec = resume.spec.model_copy(update={"settings": resume.spec.settings | speed})
    else:
        raise InputError(f"{resume.path} has no resume part. Give it as --model to a run in a new folder.")
    job = Job(recipe, spec, tuple(dataset.root for dataset in datasets), card, out, resume, time.time())
    # The steps after the last checkpoint are about to be taken again.
    job.metrics.rewrite([row for row in job.metrics.unread() if resume and row["step"] <= resume.step])
    job.events.rewrite(job.events.unread())
    return job


def _starting_point(recipe: Recipe) -> str | PolicySpec:
    if not checkpoints.holds_checkpoints(Path(recipe.model).expanduser()):
        return recipe.model
    checkpoint = checkpoints.find(recipe.model)[-1]
    if (kind := checkpoint.manifest.policy.type) != recipe.policy.type:
        raise InputError(f"{checkpoint.path} is a {kind} policy, and the recipe trains {recipe.policy.type}.")
    return checkpoint.as_base()


def _check_workers(recipe: Recipe, workers: int) -> None:
    if workers > recipe.batch:
        raise InputError(
            f"A batch of {recipe.batch} is too small for {workers} workers. Raise `batch` or lower --workers."
        )


def _on_rank(job: Job) -> None:
    from embodia.training import loop

    loop.train(job)


def _launch_and_relay(job: Job, workers: int, run: tracking.Run) -> None:
    """The ranks write to files. Only this process talks to the terminal and to MLflow."""
    metrics, events = job.metrics, job.events
    events.unread()
    training = ranks.launch(partial(_on_rank, job), workers, job.run / BOOKKEEPING / "ray")
    with progress.bar("train", job.recipe.steps) as report:
        finished = False
        while not finished:
            finished = bool(wait([training], _SECONDS_BETWEEN_RELAYS).done)
            for event in events.unread():
                _announce(event, run)
            if rows := metrics.unread():
                step, loss, rate = (rows[-1][key] for key in ("step", "loss", "samples_per_second"))
                report(step, f"loss {math.nan if loss is None else loss:.3f}, {rate:.3g} samples/s")
                run.log_metrics((row.pop("step"), row) for row in rows)
    training.result()


def _announce(event: dict[str, Any], run: tracking.Run) -> None:
    if event["event"] == "first_step":
        run.log_metrics([(0, {"seconds_to_first_step": event["seconds_to_first_step"]})])
    elif event["event"] == "skipped":
        progress.say(f"Step {event['step']} was skipped: its gradient is not finite.")
    elif event["event"] == "started":
        if event["may_not_fit"]:
            progress.say("By estimate, this does not fit in memory. Lower `micro_batch`, or add GPUs.")
        if event["missing_compiler"]:
            progress.say(
                f"No {event['missing_compiler']} was found, so training runs eagerly, without torch.compile."
            )
        progress.say(
            f"Training {event['trainable_parameters']:,} parameters from step {event['step']}, "
            f"sharded with FSDP2 over {event['ranks']} {event['device']} rank{'s' * (event['ranks'] > 1)}, "
            + ("compiled; the first step compiles." if event["compiled"] else "not compiled.")
        )
