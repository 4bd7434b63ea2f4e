"""Scores and a ranking, computed from the rows."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any, Literal

from embodia.eval import statistics
from embodia.eval.results import Row
from embodia.policies.lineage import PolicyRecord
from embodia.policies.remote.client import is_address
from embodia.schema import Schema
from embodia.simulators import Setup

_LEVEL = 0.05

Interval = tuple[float, float]


class Tally(Schema):
    checkpoint: str
    step: int | None
    episodes: int
    successes: int  # at any step
    ci95: Interval
    successes_at_end: int | None
    ci95_at_end: Interval | None

    @property
    def rate(self) -> float:
        return self.successes / self.episodes


class Score(Tally):
    task: str
    variation: str


class Standing(Tally):
    """One checkpoint, over all tasks and variations."""

    invalid_actions: int
    verdict: Literal["best", "tie", "worse"]
    difference: float | None  # its rate less the best's, on the episodes that both played
    p: float | None  # of that difference, allowing for the number of comparisons


class Verdict(Schema):
    """The contents of results.json."""

    version: int = 1
    scores: list[Score]
    best: str
    ranking: list[Standing]
    selected: bool  # the best was found by --select, and its scores are from fresh seeds
    setups: dict[str, list[Setup]] = {}  # noqa: RUF012 (pydantic copies it)
    faults: dict[str, int] = {}  # noqa: RUF012
    missing_episodes: int = 0  # given up after repeated faults, and in no score
    suite_name: str = ""
    suite: dict[str, Any] = {}  # noqa: RUF012
    policies: dict[str, PolicyRecord] = {}  # noqa: RUF012 (by the names in `scores`)
    overrides: dict[str, dict[str, Any]] = {}  # noqa: RUF012 (inference settings that differ from the files')


def judge(
    played: Mapping[str, Sequence[Row]], order: Sequence[str] | None = None, fresh: Sequence[Row] = ()
) -> Verdict:
    """`played` is by checkpoint. A selection gives its own `order`, and its winner's `fresh` rows."""
    played = {name: rows for name, rows in played.items() if rows}
    order = [name for name in order if name in played] if order else _by_rate(played)
    scored = played | ({order[0]: fresh} if fresh else {})
    ranking = []
    for name in order:
        difference, p = _compare(played[name], played[order[0]]) if name != order[0] else (None, None)
        # The leader is only known afterwards, so it is in effect tested against each of the others.
        p = None if p is None else min(p * (len(order) - 1), 1)
        worse = p is not None and p < _LEVEL and (difference or 0) < 0
        ranking.append(
            Standing(
                checkpoint=name,
                **_counts(scored[name]),
                invalid_actions=sum(row.invalid_action for row in scored[name]),
                verdict="best" if name == order[0] else "worse" if worse else "tie",
                difference=difference,
                p=p,
            )
        )
    scores = [
        Score(checkpoint=name, task=task, variation=variation, **_counts(some))
        for name, rows in scored.items()
        for (task, variation), some in by_cell(rows).items()
    ]
    return Verdict(scores=scores, best=order[0], ranking=ranking, selected=bool(fresh))


def by_cell(rows: Iterable[Row]) -> dict[tuple[str, str], list[Row]]:
    cells = defaultdict(list)
    for row in rows:
        cells[row.task, row.variation].append(row)
    return cells


def _by_rate(played: Mapping[str, Sequence[Row]]) -> list[str]:
    """On the episodes that all played. Of equals, the one that trained longest goes first."""
    outcomes = {
        name: {(r.task, r.variation, r.seed): r.success for r in rows} for name, rows in played.items()
    }
    shared = set.intersection(*map(set, outcomes.values()))

    def merit(name: str) -> tuple[float, int]:
        counted = shared or outcomes[name].keys()
        return sum(outcomes[name][episode] for episode in counted) / len(counted), played[name][0].step or 0

    return sorted(played, key=merit, reverse=True)


def _counts(rows: Sequence[Row]) -> dict:
    episodes = Counter(row.seed for row in rows)

    def interval(outcome: str) -> Interval:
        successes = Counter(row.seed for row in rows if getattr(row, outcome))
        return statistics.pooled_interval([successes[seed] for seed in episodes], list(episodes.values()))

    known = all(row.success_at_end is not None for row in rows)
    return {
        "step": rows[0].step,
        "episodes": len(rows),
        "successes": sum(row.success for row in rows),
        "ci95": interval("success"),
        "successes_at_end": sum(bool(row.success_at_end) for row in rows) if known else None,
        "ci95_at_end": interval("success_at_end") if known else None,
    }


def _compare(rows: Sequence[Row], best: Sequence[Row]) -> tuple[float | None, float | None]:
    theirs = {(row.task, row.variation, row.seed): row.success for row in best}
    shared = [row for row in rows if (row.task, row.variation, row.seed) in theirs]
    by_seed: Counter[int] = Counter()
    for row in shared:
        by_seed[row.seed] += row.success - theirs[row.task, row.variation, row.seed]
    if not shared:
        return None, None
    return by_seed.total() / len(shared), statistics.paired_p(list(by_seed.values()))


def short_names(checkpoints: Iterable[str]) -> dict[str, str]:
    """As few of each path's last folders as tell the checkpoints apart. A server keeps its address."""
    paths = {
        name: [name] if is_address(name) else [p for p in PurePosixPath(name).parts if p != "checkpoints"]
        for name in checkpoints
    }
    for depth in range(1, max(map(len, paths.values()))):
        names = {name: "/".join(parts[-depth:]) for name, parts in paths.items()}
        if len(set(names.values())) == len(names):
            return names
    return {name: name for name in paths}
