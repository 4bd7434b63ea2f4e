"""This module makes the ranking that a job ends in: a row for each variant, with its best checkpoint."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from embodia.checkpoints import Checkpoint
from embodia.eval.error_verdict import ErrorScore
from embodia.eval.verdict import Standing, Verdict
from embodia.pipeline.evaluation import policy_name, within_job
from embodia.pipeline.training import Run
from embodia.platform.storage.files import Journal
from embodia.policies import inference
from embodia.training.job import METRICS

_SCORE_FIELDS = {"episodes", "successes", "ci95", "verdict"}
_ERROR_FIELDS = {"episodes", "action_error", "ci95", "verdict"}


@dataclass(frozen=True)
class RankedRun:
    """A ranked run is a row of the ranking: a run, its best checkpoint, and that checkpoint's scores."""

    run: Run
    checkpoint: Checkpoint | None  # None if the run failed
    standings: dict[str, Standing]  # by suite
    errors: dict[str, ErrorScore]  # by data set, in a job without a suite
    action_error: float | None  # on held-out episodes
    standings_before: dict[str, Standing]  # of the checkpoint that reinforcement learning started from

    def summary(self) -> dict[str, Any]:
        """Return the row as --json prints it."""
        held_out = {
            name: score.model_dump(mode="json", include=_ERROR_FIELDS) for name, score in self.errors.items()
        }
        return {
            "name": self.run.variant.label() or self.run.variant.keys.title,
            "settings": self.run.variant.chosen,
            "run": str(self.run.path),
            "checkpoint": str(self.checkpoint.path) if self.checkpoint else None,
            "scores": _scores(self.standings),
            "scores_before": _scores(self.standings_before),
            "held_out": held_out,
            "action_error": self.action_error,
            "failure": self.run.failure,
        }


def _scores(standings: Mapping[str, Standing]) -> dict[str, Any]:
    return {suite: one.model_dump(mode="json", include=_SCORE_FIELDS) for suite, one in standings.items()}


def rank(
    runs: Sequence[Run], verdicts: Mapping[str, Verdict], errors: Mapping[str, Sequence[ErrorScore]]
) -> list[RankedRun]:
    """Rank the runs, best first, by the first suite, or else by the first data set that scored them all.

    Without either, they are ranked by the error that training measured at their last checkpoint.
    """

    def name_of(run: Run, checkpoint: Checkpoint) -> str:
        return within_job(policy_name(run, checkpoint, runs))

    all_names = {name_of(run, checkpoint) for run in runs for checkpoint in run.candidates}
    standings_by_suite = {suite: _by_name(verdict.ranking) for suite, verdict in verdicts.items()}
    errors_by_data = {data: _by_name(sorted(scores, key=_error_or_worst)) for data, scores in errors.items()}
    errors_by_data = {data: scores for data, scores in errors_by_data.items() if scores.keys() == all_names}
    orders = [list(by_name) for by_name in (standings_by_suite or errors_by_data).values()]
    positions = {name: position for position, name in enumerate(orders[0] if orders else [])}

    def position_of(run: Run, checkpoint: Checkpoint | None) -> float:
        return positions.get(name_of(run, checkpoint), math.inf) if checkpoint else math.inf

    def standings_of(run: Run, checkpoint: Checkpoint) -> dict[str, Standing]:
        name = name_of(run, checkpoint)
        return {suite: by_name[name] for suite, by_name in standings_by_suite.items() if name in by_name}

    def with_best_checkpoint(run: Run) -> RankedRun:
        if not run.checkpoints:
            return RankedRun(run, None, {}, {}, None, {})
        best = min(reversed(run.candidates), key=partial(position_of, run))  # the last wins a tie
        name = name_of(run, best)
        own_errors = {data: by_name[name] for data, by_name in errors_by_data.items()}
        if own_errors:
            action_error = next(iter(own_errors.values())).action_error
        else:
            action_error = _action_error(run.maker_of(best), best)
        before = standings_of(run, run.candidates[0]) if run.start else {}
        return RankedRun(run, best, standings_of(run, best), own_errors, action_error, before)

    def sort_key(ranked: RankedRun) -> tuple[bool, float, float]:
        has_failed = ranked.checkpoint is None
        return has_failed, position_of(ranked.run, ranked.checkpoint), _error_or_worst(ranked)

    return sorted(map(with_best_checkpoint, runs), key=sort_key)


def _by_name[Score: (Standing, ErrorScore)](scores: Sequence[Score]) -> dict[str, Score]:
    return {within_job(score.checkpoint): score for score in scores}


def _error_or_worst(scored: ErrorScore | RankedRun) -> float:
    return math.inf if scored.action_error is None else scored.action_error


def _action_error(run: Run, checkpoint: Checkpoint) -> float | None:
    """Return the error that training measured, unless that was under other inference settings."""
    if inference.changed_values(checkpoint.spec.kind, run.inference_settings):
        return None
    errors = {row["step"]: row.get("action_error") for row in Journal(run.path / METRICS).unread()}
    return errors.get(checkpoint.step)
