"""This module ranks policies by their action errors on the same recorded episodes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from embodia.eval import statistics
from embodia.eval.verdict import SIGNIFICANCE_LEVEL, BaseVerdict, Interval
from embodia.schema import Schema

PROXY = (
    "This error is only a proxy for success. The policy never has to recover from its own mistakes here, and "
    "a good action that differs from the demonstrated one counts as an error. Use it to choose a few "
    "checkpoints, and try those on the robot."
)


@dataclass(frozen=True)
class Measured:
    """This record holds one policy's mean error in each episode and column: [episodes, action_dim]."""

    step: int | None
    horizon: int  # the actions in one answer
    errors: np.ndarray
    standing_still: np.ndarray  # the errors of that baseline, at this horizon


class ErrorScore(Schema):
    """A score is one policy's action error, in the robot's units. It is None if the policy gave a NaN."""

    checkpoint: str
    step: int | None
    episodes: int
    horizon: int
    action_error: float | None
    ci95: Interval | None  # None for a single episode
    joint_errors: tuple[float, ...] | None  # for each of the verdict's `joints`
    standing_still: float  # the error of that baseline, at this horizon
    verdict: Literal["best", "tie", "worse"]
    difference: float | None = None  # its error less the best's
    difference_ci95: Interval | None = None  # paired by episode, and allowing for the number of policies


class Baseline(Schema):
    """A baseline is the error of a rule that sees no picture."""

    action_error: float
    joint_errors: tuple[float, ...]


class ErrorVerdict(BaseVerdict):
    """This verdict is the outcome of an evaluation on recorded episodes, as results.json stores it."""

    scores: list[ErrorScore]  # the best first
    data: str
    episodes: list[int]  # the numbers of those that were scored
    joints: list[str]  # the name of each column of the action
    units: list[str]
    baselines: dict[str, Baseline]  # `standing_still` at the best's horizon, and `mean_action`
    notes: list[str]


def rank(measured: Mapping[str, Measured]) -> list[ErrorScore]:
    """Score each policy, and return the scores with the lowest error first."""

    def error_and_age(name: str) -> tuple[float, int]:
        error = measured[name].errors.mean()
        return (error if np.isfinite(error) else np.inf), -(measured[name].step or 0)

    best, *others = sorted(measured, key=error_and_age)
    scores = [_score(best, measured[best], "best")]
    for name in others:
        if not np.isfinite(measured[name].errors).all():
            scores.append(_score(name, measured[name], "worse"))
            continue
        differences = (measured[name].errors - measured[best].errors).mean(axis=1)
        # The best is only known afterwards, so it is tested against each of the others (Bonferroni).
        interval = statistics.mean_interval(differences, SIGNIFICANCE_LEVEL / len(others))
        score = _score(name, measured[name], "worse" if interval and interval[0] > 0 else "tie")
        comparison = {"difference": float(differences.mean()), "difference_ci95": interval}
        scores.append(score.model_copy(update=comparison))
    return scores


def baseline(errors: np.ndarray | Sequence[np.ndarray]) -> Baseline:
    """Sum up a rule's errors, [episodes, action_dim]."""
    return Baseline(action_error=float(np.mean(errors)), joint_errors=np.mean(errors, axis=0).tolist())


def _score(name: str, measured: Measured, verdict: Literal["best", "tie", "worse"]) -> ErrorScore:
    errors = measured.errors
    is_finite = bool(np.isfinite(errors).all())
    interval = statistics.mean_interval(errors.mean(axis=1), SIGNIFICANCE_LEVEL) if is_finite else None
    return ErrorScore(
        checkpoint=name,
        step=measured.step,
        episodes=len(errors),
        horizon=measured.horizon,
        action_error=float(errors.mean()) if is_finite else None,
        ci95=(max(interval[0], 0), interval[1]) if interval else None,
        joint_errors=errors.mean(axis=0).tolist() if is_finite else None,
        standing_still=float(measured.standing_still.mean()),
        verdict=verdict if is_finite else "worse",
    )
