"""The imagine stage: Cosmos3 as a world model makes episodes, and is scored on those that it never saw."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import accumulate, batched
from pathlib import Path
from typing import Any, cast

import torch

from embodia.datasets.convert import staging, writer
from embodia.datasets.layout import Rejection, SideFile
from embodia.errors import InputError
from embodia.lineage import records
from embodia.platform import cluster, pages, progress, tracking
from embodia.platform.cluster import worker_pool
from embodia.platform.storage.files import each, location, read_stored, remove, write_json
from embodia.platform.storage.output import StageResult, claim, scratch
from embodia.schema import Schema
from embodia.stages.imagine import episodes as rollout
from embodia.stages.imagine import planning, scoring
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

SUMMARY = "imagined.json"  # written last
REPORT = "report.html"

_TEMPLATE = Path(__file__).with_name("report.html")
_EPISODES_PER_PASS = 16  # at most


class Summary(Schema):
    version: int = 1
    checkpoint: str
    mode: str
    data: str
    state: rollout.State
    episodes: int
    frames: int
    rejected: list[Rejection]
    scored_on: str | None
    scores: list[dict[str, Any]]
    notes: list[str]


def imagine(
    policy: str | Path,
    data: str | Path,
    out: str | Path,
    *,
    mode: str | None = None,
    limit: int | None = None,
    task: str | None = None,
    seed: int = 0,
    workers: int | None = None,
    embodiment: str | None = None,
    card: str | None = None,
) -> StageResult:
    """Of a run, the last checkpoint is taken. A higher `limit` adds to what a lower one made."""
    out, stored = location(out), planning.world_model(str(policy), card, embodiment)
    order, source = planning.settle(stored, str(data), out, mode=mode, seed=seed, task=task, card=card)
    scored_on, jobs = planning.list_jobs(stored, source, limit)
    request = {
        "checkpoint": stored.identity,
        "embodiment": order.robot,
        "data fingerprint": source.fingerprint,
    }
    request |= {"mode": order.mode, "seed": seed, "task": task}
    with claim(out, "imagine", request):
        done = {int(file.stem) for file in (out / OUTCOMES).glob("*.json")}
        if done - {job.episode for job in jobs}:
            raise InputError(f"{out} holds {len(done)} episodes already. Choose another folder for fewer.")
        todo = [job for job in jobs if job.episode not in done]
        reused = not todo and (out / SUMMARY).exists()
        if not reused:
            names = {"policy": stored.name, "data": source.location, "out": out, "limit": limit}
            with tracking.run("imagine", request | names) as run:
                if isinstance(source, Recorded):
                    records.log_data(run, [records.of_dataset(source.dataset)], "generation")
                write_json(scratch(out) / "begun.json", {})  # from now on the folder is bound to this request
                (out / SUMMARY).unlink(missing_ok=True)
                with progress.bar("imagine", len(jobs)) as report:
                    for count in accumulate(_spread(order, source, todo, workers)):
                        report(len(done) + count)
                run.log_metrics([(0, _metrics(_finish(order, source, jobs, scored_on)))])
                run.log_file(out / REPORT)
        summary = read_stored(out / SUMMARY, Summary).model_dump(exclude={"version"})
        return StageResult(out, reused, summary | {"report": str(out / REPORT)})


def _spread(
    order: Order, source: Recorded | Videos, jobs: Sequence[ImagineTask], workers: int | None
) -> Iterator[int]:
    """Yields the size of each block that is finished."""
    if not (blocks := list(batched(jobs, min(order.transform.clips_per_pass, _EPISODES_PER_PASS)))):
        return
    if workers is None and cluster.is_private() and min(len(blocks), torch.accelerator.device_count()) <= 1:
        yield from map(Imaginer(order, source), blocks)
        return
    gpus = cluster.count("GPU")
    size = min(workers or gpus, gpus) if gpus else workers or cluster.count("CPU")
    with closing(worker_pool.WorkerPool(partial(Imaginer, order), size, patience=SECONDS_PER_PASS)) as team:
        yield from team.results(blocks, lambda block: f"A worker failed at {source.name(block[0].episode)}")


def _finish(
    order: Order, source: Recorded | Videos, jobs: Sequence[ImagineTask], scored_on: str | None
) -> Summary:
    """Writes the data set, the page and the summary from what the workers left."""
    out = order.out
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
    pages.write(out / REPORT, _TEMPLATE, **summary.model_dump(), shown=shown, baselines=scoring.BASELINES)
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
