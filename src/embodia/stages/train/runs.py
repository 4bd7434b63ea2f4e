"""This module holds the steps of a run that `train` and `reinforce` have in common."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from embodia.checkpoints import resuming
from embodia.errors import InputError
from embodia.lineage import records
from embodia.platform import tracking
from embodia.platform.storage.files import Journal
from embodia.training.job import METRICS, TrainJob
from embodia.training.recipe import Recipe

if TYPE_CHECKING:
    from embodia.stages.train.launching import Launch


def ranks_asked_for(workers: int | None, nodes: int | None, gpus_per_node: int | None) -> int | None:
    """Return the number of ranks that a command's flags ask for, if any."""
    if (nodes is None) != (gpus_per_node is None) or (nodes and workers):
        raise InputError("Give either --workers, or both --nodes and --gpus-per-node.")
    return nodes * gpus_per_node if nodes and gpus_per_node else workers


def is_finished(run: Path, recipe: Recipe) -> bool:
    """Tell whether a run has an intact checkpoint of the recipe's last step, or of a later one."""
    saved = resuming.readable(run)
    return bool(saved) and saved[-1].step >= recipe.steps and saved[-1].seems_intact


def launch_tracked(job: TrainJob, launch: "Launch", more: Mapping[str, Any] | None = None) -> None:
    """Train a job as an MLflow run, whose parameters are the recipe's keys and any `more`."""
    parameters = job.recipe.model_dump(mode="json") | dict(more or {})
    parameters |= {"recipe": job.lineage.recipe_name, "datasets": job.data, "out": job.run}
    with tracking.run(job.STAGE, parameters, job.run) as run, records.registering(run, job.run):
        records.log_data(run, job.lineage.data, "training")
        launch(job, run)


def summary(run: Path) -> dict[str, Any]:
    """Return a run's last step, its loss there, and its checkpoints. A planner's has its accuracy too."""
    saved = resuming.readable(run)
    step = saved[-1].step
    last = {row["step"]: row for row in Journal(run / METRICS).unread()}.get(step, {})
    accuracies = {name: last[name] for name in last if "accuracy" in name or name == "held_out_questions"}
    paths = [str(checkpoint.path) for checkpoint in saved]
    return {"step": step, "loss": last.get("loss"), **accuracies, "checkpoints": paths}
