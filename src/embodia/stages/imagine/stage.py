"""The imagine stage: Cosmos3 as a world model makes episodes, and is scored on those that it never saw."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import accumulate, batched
from pathlib import Path
from typing import Any, cast

import torch

from embodia.checkpoints.resolve import resolve_stored
from embodia.datasets.convert import staging, writer
from embodia.datasets.layout import Rejection, SideFile
from embodia.errors import InputError
from embodia.eval.baselines import BASELINES
from embodia.lineage import records
from embodia.platform import cluster, pages, progress, tracking
from embodia.platform.cluster import worker_pool
from embodia.platform.storage.files import each, location, read_stored, remove, write_json
from embodia.platform.storage.output import claim, scratch
from embodia.schema import Schema
from embodia.stages.imagine import planning, scoring
from embodia.stages.imagine.episodes import State
from embodia.stages.imagine.sources import Recorded, Videos
from embodia.stages.imagine.worker import (
    OUTCOMES,
    SECONDS_PER_PASS,
    Imaginer,
    ImagineTask,
    Order,
    Outcome,
    outcome_file,
    staged_folder,
)
from embodia.stages.protocol import StageResult

SUMMARY = "imagined.json"  # written last
REPORT = "report.html"

_TEMPLATE = Path(__file__).with_name("report.html")
_EPISODES_PER_PASS = 16  # at most


class Summary(Schema):
    version: int = 1
    checkpoint: str
    mode: str
    data: str
    state: State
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
        order, source = self._settled
        return {
            "checkpoint": order.policy.identity,
            "embodiment": order.robot,
            "data fingerprint": source.fingerprint,
            "mode": order.mode,
            "seed": self.seed,
            "task": self.task,
        }

    def check(self) -> None:
        self.inputs()

    def run(self, out: str | Path) -> StageResult:
        out = location(out)
        order, source = self._settled
        if f"{out}/".startswith(f"{source.location}/"):
            raise InputError(f"{out} lies inside --data, which is never written. Choose a folder outside it.")
        scored_on, jobs = planning.list_jobs(order.policy, source, self.limit)
        with claim(out, "imagine", self.inputs()):
            done = {int(file.stem) for file in (out / OUTCOMES).glob("*.json")}
            if done - {job.episode for job in jobs}:
                raise InputError(
                    f"{out} holds {len(done)} episodes already. Choose another folder for fewer."
                )
            missing = [job for job in jobs if job.episode not in done]
            reused = not missing and (out / SUMMARY).exists()
            if not reused:
                self._generate(out, jobs, missing, scored_on)
            summary = read_stored(out / SUMMARY, Summary).model_dump(exclude={"version"})
            return StageResult(out, reused, summary | {"report": str(out / REPORT)})

    @cached_property
    def _settled(self) -> tuple[Order, Recorded | Videos]:
        policy = resolve_stored(
            str(self.policy), card=self.card, embodiment=self.embodiment, overrides=self.overrides
        )
        return planning.settle(
            policy, str(self.data), mode=self.mode, seed=self.seed, task=self.task, card=self.card
        )

    def _generate(
        self, out: Path, jobs: Sequence[ImagineTask], missing: Sequence[ImagineTask], scored_on: str | None
    ) -> None:
        order, source = self._settled
        names = {"policy": order.policy.name, "data": source.location, "out": out, "limit": self.limit}
        with tracking.run("imagine", self.inputs() | names | order.policy.overrides) as run:
            if isinstance(source, Recorded):
                records.log_data(run, [records.of_dataset(source.dataset)], "generation")
            write_json(scratch(out) / "begun.json", {})  # from now on the folder is bound to these inputs
            (out / SUMMARY).unlink(missing_ok=True)
            with progress.bar("imagine", len(jobs)) as report:
                for count in accumulate(_spread(order, out, source, missing, self.workers)):
                    report(len(jobs) - len(missing) + count)
            run.log_metrics([(0, _metrics(_finish(order, out, source, jobs, scored_on)))])
            run.log_file(out / REPORT)


def _spread(
    order: Order, out: Path, source: Recorded | Videos, jobs: Sequence[ImagineTask], workers: int | None
) -> Iterator[int]:
    """Yields the size of each block that is finished."""
    if not (blocks := list(batched(jobs, min(order.world_model().batch_size, _EPISODES_PER_PASS)))):
        return
    if workers is None and cluster.is_private() and min(len(blocks), torch.accelerator.device_count()) <= 1:
        yield from map(Imaginer(order, out, source), blocks)
        return
    gpus = cluster.count("GPU")
    size = min(workers or gpus, gpus) if gpus else workers or cluster.count("CPU")
    with closing(
        worker_pool.WorkerPool(partial(Imaginer, order, out), size, patience=SECONDS_PER_PASS)
    ) as team:
        yield from team.results(blocks, lambda block: f"A worker failed at {source.name(block[0].episode)}")


def _finish(
    order: Order, out: Path, source: Recorded | Videos, jobs: Sequence[ImagineTask], scored_on: str | None
) -> Summary:
    """Writes the data set, the page and the summary from what the workers left."""
    found = each(lambda job: read_stored(outcome_file(out, job.episode), Outcome), jobs, out)
    outcomes = {job: outcome for job, outcome in zip(jobs, found, strict=True) if not outcome.refusal}
    rejected = [
        Rejection(source=source.name(job.episode), reason=outcome.refusal)
        for job, outcome in zip(jobs, found, strict=True)
        if outcome.refusal
    ]
    if not (folders := [staged_folder(out, job.episode) for job in outcomes if job.written]):
        remove(out / OUTCOMES)  # nothing was made, so the folder is free for another attempt
        remove(scratch(out))
        raise InputError(
            f"No episode of {source.location} can be used. {rejected[0].source}: {rejected[0].reason}"
        )
    episodes = cast(list[staging.Staged], each(staging.staged, folders, out))
    side_file = SideFile(embodiment=order.made, rejected=tuple(rejected))
    writer.assemble(out, list(zip(folders, episodes, strict=True)), side_file)
    summary = Summary(
        checkpoint=order.policy.name,
        mode=order.mode,
        data=source.location,
        state=order.state,
        episodes=len(episodes),
        frames=sum(episode.length for episode in episodes),
        rejected=rejected,
        scored_on=scored_on,
        scores=scoring.scores((outcome.steps, outcome.errors) for outcome in outcomes.values()),
        notes=planning.notes(order, scored_on),
    )
    shown = [
        (job, source.name(job.episode), one) for job, one in outcomes.items() if job.shown and one.preview
    ]
    pages.write(out / REPORT, _TEMPLATE, **summary.model_dump(), shown=shown, baselines=BASELINES)
    write_json(out / SUMMARY, summary)
    return summary


def _metrics(summary: Summary) -> dict[str, float]:
    metrics: dict[str, float] = {"episodes": summary.episodes, "frames": summary.frames}
    for row in summary.scores:
        name = row["of"].replace(".", "/")
        metrics |= {
            f"{name}_error": row["error"],
            f"{name}_error_of_{row['baseline']}": row["baseline_error"],
        }
    return metrics
