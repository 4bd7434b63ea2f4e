"""The one ranking that a job ends in: a row for each variant, with its best checkpoint."""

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
from embodia.training.job import METRICS


@dataclass(frozen=True)
class Place:
    run: Run
    checkpoint: Checkpoint | None
    standings: dict[str, Standing]  # by suite
    action_error: float | None

    def summary(self) -> dict[str, Any]:
        counts = {"episodes", "successes", "ci95", "verdict"}
        return {
            "name": self.run.variant.label() or self.run.variant.keys.title,
            "settings": self.run.variant.chosen,
            "run": str(self.run.path),
            "checkpoint": str(self.checkpoint.path) if self.checkpoint else None,
            "scores": {name: s.model_dump(mode="json", include=counts) for name, s in self.standings.items()},
            "action_error": self.action_error,
            "failure": self.run.failure,
        }


def rank(runs: Sequence[Run], verdicts: Mapping[str, Verdict]) -> list[Place]:
    """By the first suite. Without one, by the last checkpoint's error on held-out episodes."""
    standings = {
        suite: {within_job(one.checkpoint): one for one in verdict.ranking}
        for suite, verdict in verdicts.items()
    }
    order = {name: number for number, name in enumerate(next(iter(standings.values()), ()))}

    def name_of(run: Run, checkpoint: Checkpoint) -> str:
        return within_job(policy_name(run, checkpoint, runs))

    def position(run: Run, checkpoint: Checkpoint | None) -> float:
        return order.get(name_of(run, checkpoint), math.inf) if checkpoint else math.inf

    def place(run: Run) -> Place:
        best = min(reversed(run.checkpoints), key=partial(position, run), default=None)
        if best is None:
            return Place(run, None, {}, None)
        name = name_of(run, best)
        scores = {suite: by_name[name] for suite, by_name in standings.items() if name in by_name}
        errors = {row["step"]: row.get("action_error") for row in Journal(run.path / METRICS).unread()}
        return Place(run, best, scores, errors.get(best.step))

    def merit(one: Place) -> tuple[bool, float, float]:
        error = math.inf if one.action_error is None else one.action_error
        return one.checkpoint is None, position(one.run, one.checkpoint), error

    return sorted(map(place, runs), key=merit)
