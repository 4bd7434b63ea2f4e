"""The eval stage: checkpoints run closed-loop in a simulator, all on the same seeds."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

from embodia import checkpoints, simulators
from embodia.eval import report, results
from embodia.eval.results import Row, Score
from embodia.eval.rollout import Block, Evaluator, choose_robot
from embodia.eval.suite import Suite
from embodia.pipelines.output import StageResult, claim
from embodia.platform import cluster, progress, settings, tracking
from embodia.platform.files import Journal, write_json

_SEEDS_PER_BLOCK = 5


def evaluate(
    policies: Sequence[str | Path],
    suite_name: str | Path,
    out: str | Path,
    *,
    embodiment: str | None = None,
    workers: int | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> StageResult:
    suite = settings.load("suite", suite_name, Suite, overrides)
    found = list({c.identity: c for policy in policies for c in checkpoints.find(policy)}.values())
    simulated = {task: simulators.create(task).embodiment for task in suite.tasks}
    filmed = suite.seeds[: suite.videos]
    wanted = [
        Block(checkpoint, choose_robot(checkpoint, task, robot, embodiment), task, tuple(suite.seeds), filmed)
        for checkpoint in found
        for task, robot in simulated.items()
    ]
    # A rerun may add episodes, and a run may have gained checkpoints.
    request = {
        "policies": [Path(policy).expanduser().resolve() for policy in policies],
        "tasks": suite.tasks,
        "seed": suite.seed,
        "embodiment": embodiment,
    }
    with claim(out, "eval", request) as out:
        todo = _missing(wanted, out)
        if not todo:
            return StageResult(out, True, _conclude(wanted, suite, out)[1])
        with tracking.run("eval", request | suite.model_dump() | {"out": out}) as run:
            _roll_out(todo, out, workers)
            scores, summary = _conclude(wanted, suite, out)
            _track(run, scores, out)
        return StageResult(out, False, summary)


def _stored(out: Path) -> dict[tuple[str, str, int], Row]:
    return {(row.identity, row.task, row.seed): row for row in results.read_rows(out)}


def _missing(wanted: Sequence[Block], out: Path) -> list[Block]:
    stored, todo = _stored(out), []
    for whole in wanted:
        identity = whole.checkpoint.identity
        seeds = [seed for seed in whole.seeds if (identity, whole.task, seed) not in stored]
        todo += [replace(whole, seeds=some) for some in batched(seeds, _SEEDS_PER_BLOCK)]
    return todo


def _roll_out(todo: Sequence[Block], out: Path, workers: int | None) -> None:
    journal, done = Journal(out / results.ROWS), 0
    journal.rewrite(journal.unread())
    with (
        cluster.pool(partial(Evaluator, out), workers, most=len(todo)) as work,
        progress.bar("eval", sum(len(block.seeds) for block in todo)) as report_progress,
    ):
        for rows in work(todo):
            journal.append(*(row.model_dump() for row in rows))
            report_progress(done := done + len(rows))


def _conclude(wanted: Sequence[Block], suite: Suite, out: Path) -> tuple[list[Score], dict[str, Any]]:
    stored, rows = _stored(out), []
    for whole in wanted:
        identity, where = whole.checkpoint.identity, {"checkpoint": str(whole.checkpoint.path)}
        rows += [stored[identity, whole.task, seed].model_copy(update=where) for seed in whole.seeds]
    scores = results.score(rows)
    write_json(out / results.SUMMARY, summary := results.summary(scores))
    report.write(out, suite, rows, scores)
    return scores, summary


def _track(run: tracking.Run, scores: Sequence[Score], out: Path) -> None:
    """A curve over training steps for each task, and for each training run if there are several."""
    several = len({score.run for score in scores}) > 1
    run.log_metrics(
        (score.step, {"/".join(["success", *[score.run.name] * several, score.task]): score.rate})
        for score in scores
    )
    for name in (results.SUMMARY, report.REPORT):
        run.log_file(out / name)
