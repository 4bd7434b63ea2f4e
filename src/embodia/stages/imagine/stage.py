"""This module holds the imagine stage, in which a world model generates episodes and is scored."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import accumulate, batched
from pathlib import Path
from typing import Any

from embodia.checkpoints.resolve import resolve_stored
from embodia.datasets.layout import Rejection, SideFile
from embodia.eval.baselines import BASELINES
from embodia.lineage import records
from embodia.platform import pages, progress, tracking
from embodia.platform.cluster import model_workers
from embodia.platform.storage.files import location, read_stored, write_json
from embodia.platform.storage.output import claim
from embodia.schema import Schema
from embodia.stages import derived
from embodia.stages.derived import REPORT
from embodia.stages.imagine import planning, scoring
from embodia.stages.imagine.episodes import StateSource
from embodia.stages.imagine.sources import DatasetSource, EpisodeSource
from embodia.stages.imagine.worker import ImaginePlan, ImagineTask, ImagineWorker, Outcome
from embodia.stages.protocol import StageResult
from embodia.wording import counted

SUMMARY = "imagined.json"  # written last

_TEMPLATE = Path(__file__).with_name("report.html")
_MAX_BATCH_SIZE = 16  # episodes


class Summary(Schema):
    """A summary says what was generated, and how the model scored. It marks the output as finished."""

    version: int = 1
    checkpoint: str
    mode: str
    data: str
    state: StateSource
    episodes: int
    frames: int
    rejected: list[Rejection]
    scored_on: str | None
    scores: list[dict[str, Any]]
    notes: list[str]


@dataclass
class Imagine:
    """This stage generates episodes with a policy, or a run's last checkpoint, as a world model.

    A higher `limit` adds to what a lower one made. `overrides` holds inference settings.
    """

    policy: str | Path
    data: str | Path
    mode: str | None = None
    limit: int | None = None
    task: str | None = None
    seed: int = 0
    workers: int | None = None
    embodiment: str | None = None
    card: str | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict)

    def inputs(self) -> dict[str, Any]:
        plan, source = self._plan_and_source
        edits = source.dataset.edits.digest if isinstance(source, DatasetSource) else None
        return ({"data edits": edits} if edits else {}) | {
            "checkpoint": plan.policy.identity,
            "embodiment": plan.robot_index,
            "data fingerprint": source.fingerprint,
            "mode": plan.mode,
            "seed": self.seed,
            "task": self.task,
        }

    def check(self) -> None:
        self.inputs()

    def run(self, out: str | Path) -> StageResult:
        out = location(out)
        plan, source = self._plan_and_source
        derived.refuse_inside(out, source.location, "--data")
        scored_on, tasks = planning.list_tasks(plan.policy, source, self.limit)
        with claim(out, "imagine", self.inputs()):
            done = derived.finished(out, [task.episode for task in tasks])
            missing = [task for task in tasks if task.episode not in done]
            reused = not missing and (out / SUMMARY).exists()
            if not reused:
                self._generate(out, tasks, missing, scored_on)
            summary = read_stored(out / SUMMARY, Summary).model_dump(exclude={"version"})
            return StageResult(out, reused, summary | {"report": str(out / REPORT)})

    @cached_property
    def _plan_and_source(self) -> tuple[ImaginePlan, EpisodeSource]:
        policy = resolve_stored(
            str(self.policy), card=self.card, embodiment=self.embodiment, overrides=self.overrides
        )
        return planning.make_plan(
            policy, str(self.data), mode=self.mode, seed=self.seed, task=self.task, card=self.card
        )

    def _generate(
        self, out: Path, tasks: Sequence[ImagineTask], missing: Sequence[ImagineTask], scored_on: str | None
    ) -> None:
        """Run the `missing` tasks, and then write the outputs of all `tasks`."""
        plan, source = self._plan_and_source
        parameters = {"policy": plan.policy.name, "data": source.location, "out": out, "limit": self.limit}
        with tracking.run("imagine", self.inputs() | parameters | plan.policy.overrides) as run:
            if isinstance(source, DatasetSource):
                records.log_data(run, [records.of_dataset(source.dataset)], "generation")
            derived.begin(out, SUMMARY)
            done_before = len(tasks) - len(missing)
            with progress.bar("imagine", len(tasks)) as show_progress:
                for done_now in accumulate(_run_tasks(plan, out, source, missing, self.workers)):
                    show_progress(done_before + done_now)
            summary = _write_outputs(plan, out, source, tasks, scored_on)
            run.log_metrics([(0, _metrics(summary))])
            run.log_file(out / REPORT)


def _run_tasks(
    plan: ImaginePlan, out: Path, source: EpisodeSource, tasks: Sequence[ImagineTask], workers: int | None
) -> Iterator[int]:
    """Run the tasks in batches, and yield the size of each batch as it finishes."""
    batch_size = min(plan.world_model().batch_size, _MAX_BATCH_SIZE)
    return model_workers.run_jobs(
        partial(ImagineWorker, plan, out),
        list(batched(tasks, batch_size)),
        workers,
        failed=lambda batch: f"A worker failed at {source.name(batch[0].episode)}",
    )


def _write_outputs(
    plan: ImaginePlan, out: Path, source: EpisodeSource, tasks: Sequence[ImagineTask], scored_on: str | None
) -> Summary:
    """Write the data set, the report and the summary from what the workers stored."""
    stored = derived.read_outcomes(out, [task.episode for task in tasks], Outcome)
    rejected = derived.rejections(stored, source.name)
    outcomes = {task: stored[task.episode] for task in tasks if not stored[task.episode].refusal}
    folders = [derived.staged_folder(out, task.episode) for task in outcomes if task.written]
    side_file = SideFile(embodiment=plan.output_embodiment, rejected=tuple(rejected))
    episodes = derived.assemble(out, folders, side_file, source.location)
    summary = Summary(
        checkpoint=plan.policy.name,
        mode=plan.mode,
        data=source.location,
        state=plan.state,
        episodes=len(episodes),
        frames=sum(episode.length for episode in episodes),
        rejected=rejected,
        scored_on=scored_on,
        scores=scoring.scores((outcome.steps, outcome.errors) for outcome in outcomes.values()),
        notes=planning.notes(plan, scored_on),
    )
    shown = [
        (task, source.name(task.episode), outcome)
        for task, outcome in outcomes.items()
        if task.shown and outcome.preview
    ]
    pages.write(
        out / REPORT, _TEMPLATE, **summary.model_dump(), shown=shown, baselines=BASELINES, counted=counted
    )
    write_json(out / SUMMARY, summary)
    return summary


def _metrics(summary: Summary) -> dict[str, float]:
    """Return the summary's numbers under their names in MLflow."""
    metrics: dict[str, float] = {"episodes": summary.episodes, "frames": summary.frames}
    for row in summary.scores:
        name = row["of"].replace(".", "/")
        metrics[f"{name}_error"] = row["error"]
        metrics[f"{name}_error_of_{row['baseline']}"] = row["baseline_error"]
    return metrics
