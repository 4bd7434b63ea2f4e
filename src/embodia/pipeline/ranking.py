"""This module makes the ranking that a job ends in: a row for each variant, with its best checkpoint."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from embodia.checkpoints import Checkpoint
from embodia.eval.verdict import Standing, Verdict
from embodia.pipeline.evaluation import policy_name, within_job
from embodia.pipeline.training import Run
from embodia.platform.storage.files import Journal
from embodia.policies import inference
from embodia.training.job import METRICS

_SCORE_FIELDS = {"episodes", "successes", "ci95", "verdict"}


@dataclass(frozen=True)
class RankedRun:
    """A ranked run is a row of the ranking: a run, its best checkpoint, and that checkpoint's scores."""

    run: Run
    checkpoint: Checkpoint | None  # None if the run failed
    standings: dict[str, Standing]  # by suite
    action_error: float | None  # on held-out episodes

    def summary(self) -> dict[str, Any]:
        """Return the row as --json prints it."""
        scores = {
            suite: standing.model_dump(mode="json", include=_SCORE_FIELDS)
            for suite, standing in self.standings.items()
        }
        return {
            "name": self.run.variant.label() or self.run.variant.keys.title,
            "settings": self.run.variant.chosen,
            "run": str(self.run.path),
            "checkpoint": str(self.checkpoint.path) if self.checkpoint else None,
            "scores": scores,
            "action_error": self.action_error,
            "failure": self.run.failure,
        }


def rank(runs: Sequence[Run], verdicts: Mapping[str, Verdict]) -> list[RankedRun]:
    """Rank the runs, best first, by the first suite.

    Without a suite, they are ranked by their last checkpoint's error on held-out episodes.
    """
    standings_by_suite = {suite: _standings_by_name(verdict) for suite, verdict in verdicts.items()}
    first_suite = next(iter(standings_by_suite.values()), {})
    positions = {name: position for position, name in enumerate(first_suite)}

    def name_of(run: Run, checkpoint: Checkpoint) -> str:
        return within_job(policy_name(run, checkpoint, runs))

    def position_of(run: Run, checkpoint: Checkpoint | None) -> float:
        return positions.get(name_of(run, checkpoint), math.inf) if checkpoint else math.inf

    def with_best_checkpoint(run: Run) -> RankedRun:
        if not run.checkpoints:
            return RankedRun(run, None, {}, None)
        best = min(reversed(run.checkpoints), key=partial(position_of, run))  # the last wins a tie
        name = name_of(run, best)
        standings = {suite: by_name[name] for suite, by_name in standings_by_suite.items() if name in by_name}
        return RankedRun(run, best, standings, _action_error(run, best))

    def sort_key(ranked: RankedRun) -> tuple[bool, float, float]:
        has_failed = ranked.checkpoint is None
        error = math.inf if ranked.action_error is None else ranked.action_error
        return has_failed, position_of(ranked.run, ranked.checkpoint), error

    return sorted(map(with_best_checkpoint, runs), key=sort_key)


def _standings_by_name(verdict: Verdict) -> dict[str, Standing]:
    return {within_job(standing.checkpoint): standing for standing in verdict.ranking}


def _action_error(run: Run, checkpoint: Checkpoint) -> float | None:
    """Return the error that training measured, unless that was under other inference settings."""
    if inference.changed_values(checkpoint.spec.kind, run.inference_settings):
        return None
    errors = {row["step"]: row.get("action_error") for row in Journal(run.path / METRICS).unread()}
    return errors.get(checkpoint.step)
