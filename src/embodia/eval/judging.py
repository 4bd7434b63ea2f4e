"""This module computes scores and a ranking of checkpoints from the outcomes of their episodes."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from embodia.eval import statistics
from embodia.eval.verdict import SIGNIFICANCE_LEVEL, Interval, Paired, Score, Standing, Verdict


class Outcome(Protocol):
    """An outcome is what a verdict needs of a simulator's `results.Row` or of a `trials.Trial`."""

    @property
    def cluster(self) -> Hashable:
        """The seed or the scene. Only episodes that differ in it count as independent."""

    @property
    def task(self) -> str: ...
    @property
    def variation(self) -> str: ...
    @property
    def step(self) -> int | None: ...
    @property
    def success(self) -> bool: ...
    @property
    def success_at_end(self) -> bool | None: ...
    @property
    def invalid_action(self) -> bool: ...


class _Episode(NamedTuple):
    cluster: Hashable
    task: str
    variation: str
    attempt: int


def judge(
    played: Mapping[str, Sequence[Outcome]], order: Sequence[str] | None = None, fresh: Sequence[Outcome] = ()
) -> Verdict:
    """Score and rank checkpoints, given the rows of each in `played`.

    A selection gives its own `order`, and the `fresh` rows from which its winner is scored.
    """
    played = {name: rows for name, rows in played.items() if rows}
    order = [name for name in order if name in played] if order else _order_by_rate(played)
    best = order[0]
    scored = dict(played)
    if fresh:
        scored[best] = fresh

    ranking = []
    for name in order:
        if name == best:
            solves_any = any(row.success for row in scored[name])
            ranking.append(_standing(name, scored[name], "best" if solves_any else "tie"))
            continue
        paired, p = _compare(played[name], played[best], comparisons=len(order) - 1)
        is_behind = paired is not None and paired.successes < paired.best_successes
        is_worse = is_behind and p is not None and p < SIGNIFICANCE_LEVEL
        ranking.append(_standing(name, scored[name], "worse" if is_worse else "tie", paired, p))
    scores = [
        Score(checkpoint=name, task=task, variation=variation, **_tally(cell_rows))
        for name, rows in scored.items()
        for (task, variation), cell_rows in by_cell(rows).items()
    ]
    return Verdict(scores=scores, best=best, ranking=ranking, selected=bool(fresh))


def by_cell[Row: Outcome](rows: Iterable[Row]) -> dict[tuple[str, str], list[Row]]:
    """Group rows by task and variation."""
    cells = defaultdict(list)
    for row in rows:
        cells[row.task, row.variation].append(row)
    return cells


def _outcomes(rows: Iterable[Outcome]) -> dict[_Episode, bool]:
    """Return the successes by keys that pair them with another checkpoint's: its nth try with the nth."""
    tries: Counter[Hashable] = Counter()
    outcomes = {}
    for row in rows:
        scene = (row.cluster, row.task, row.variation)
        tries[scene] += 1
        outcomes[_Episode(*scene, tries[scene])] = row.success
    return outcomes


def _order_by_rate(played: Mapping[str, Sequence[Outcome]]) -> list[str]:
    """Rank checkpoints by how each two do on the episodes that both ran.

    If all ran the same episodes, that is the order of their rates. The longest trained of equals goes first.
    """
    outcomes = [_outcomes(rows) for rows in played.values()]
    episodes = set().union(*outcomes)
    ran = np.array([[episode in own for episode in episodes] for own in outcomes], float)
    solved = np.array([[own.get(episode, False) for episode in episodes] for own in outcomes], float)
    successes = solved @ ran.T  # [i, j] counts those of i on the episodes that j ran too
    leads = successes - successes.T
    merits = {}
    for index, (name, rows) in enumerate(played.items()):
        defeats = (leads[index] < 0).sum()
        rate = solved[index].sum() / len(rows)
        merits[name] = (solved[index].any(), -defeats, leads[index].sum(), rows[0].step or 0, rate)
    return sorted(played, key=merits.__getitem__, reverse=True)


def _standing(
    checkpoint: str,
    rows: Sequence[Outcome],
    verdict: Literal["best", "tie", "worse"],
    paired: Paired | None = None,
    p: float | None = None,
) -> Standing:
    return Standing(
        checkpoint=checkpoint,
        **_tally(rows),
        invalid_actions=sum(row.invalid_action for row in rows),
        verdict=verdict,
        difference=(paired.successes - paired.best_successes) / paired.episodes if paired else None,
        p=p,
        paired=paired,
    )


def _tally(rows: Sequence[Outcome]) -> dict[str, Any]:
    """Return the fields of a `Tally` of one checkpoint's rows, except its name."""
    episodes_by_cluster = Counter(row.cluster for row in rows)

    def interval(successful: Sequence[Outcome]) -> Interval:
        successes_by_cluster = Counter(row.cluster for row in successful)
        successes = [successes_by_cluster[cluster] for cluster in episodes_by_cluster]
        return statistics.pooled_interval(successes, list(episodes_by_cluster.values()))

    solved = [row for row in rows if row.success]
    solved_at_end = [row for row in rows if row.success_at_end]
    end_is_known = all(row.success_at_end is not None for row in rows)
    return {
        "step": rows[0].step,
        "episodes": len(rows),
        "successes": len(solved),
        "ci95": interval(solved),
        "successes_at_end": len(solved_at_end) if end_is_known else None,
        "ci95_at_end": interval(solved_at_end) if end_is_known else None,
    }


def _compare(
    rows: Sequence[Outcome], best_rows: Sequence[Outcome], comparisons: int
) -> tuple[Paired | None, float | None]:
    """Count the episodes that a checkpoint shares with the best, if any, and test their difference."""
    best_outcomes = _outcomes(best_rows)
    shared = {episode: success for episode, success in _outcomes(rows).items() if episode in best_outcomes}
    if not shared:
        return None, None
    differences_by_cluster: Counter[Hashable] = Counter()
    for episode, success in shared.items():
        differences_by_cluster[episode.cluster] += int(success) - int(best_outcomes[episode])
    successes = sum(shared.values())
    best_successes = successes - differences_by_cluster.total()
    paired = Paired(episodes=len(shared), successes=successes, best_successes=best_successes)
    p = statistics.paired_p(list(differences_by_cluster.values()))
    # The best is only known afterwards, so it is in effect tested against each of the others (Bonferroni).
    return paired, min(p * comparisons, 1)
