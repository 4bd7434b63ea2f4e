"""This module computes scores and a ranking of checkpoints from the rows of their episodes."""

import json
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any, Literal, NamedTuple, Protocol, Self

import numpy as np

from embodia.eval import statistics
from embodia.platform.redaction import redacted
from embodia.policies.lineage import PolicyRecord
from embodia.policies.planning_settings import SECTION, AskingSettings
from embodia.policies.remote.client import is_address
from embodia.realtime import plan
from embodia.schema import Schema, stable_dump
from embodia.simulators import Setup

SIGNIFICANCE_LEVEL = 0.05
_SMALLEST_P_SHOWN = 0.001

Interval = tuple[float, float]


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


class Tally(Schema):
    """A tally counts one checkpoint's successes, with 95% intervals for their rates."""

    checkpoint: str
    step: int | None
    episodes: int
    successes: int  # at any step
    ci95: Interval
    successes_at_end: int | None  # at the last step; unknown where a success ends the episode
    ci95_at_end: Interval | None

    @property
    def rate(self) -> float:
        """The share of the episodes that succeeded at any step."""
        return self.successes / self.episodes


class Score(Tally):
    """A score is a checkpoint's tally in one task and variation."""

    task: str
    variation: str


class Paired(Schema):
    """These counts are of the episodes that a checkpoint and the best one both ran."""

    episodes: int
    successes: int
    best_successes: int


class Standing(Tally):
    """A standing is a checkpoint's tally over all tasks and variations, compared with the best one's."""

    invalid_actions: int  # episodes that ended because the policy gave a NaN
    verdict: Literal["best", "tie", "worse"]  # one that solves nothing is never the best
    difference: float | None  # its rate less the best's, on the episodes that both ran
    p: float | None  # of that difference, allowing for the number of comparisons
    paired: Paired | None = None  # what the difference comes from

    @property
    def p_in_words(self) -> str:
        """The p-value as tables show it."""
        if self.p is None:
            return ""
        return f"p < {_SMALLEST_P_SHOWN}" if self.p < _SMALLEST_P_SHOWN else f"p = {self.p:.2g}"


class PlannerRecord(Schema):
    """This record names the planner under which all policies of a verdict acted."""

    name: str
    identity: str
    settings: dict[str, Any]  # those that change results
    answers: plan.Tally | None = None  # over all scored episodes
    model: PolicyRecord | None = None  # its lineage. A simulator's subtasks have none

    @classmethod
    def of(
        cls, name: str, identity: str, settings: AskingSettings, model: PolicyRecord | None = None
    ) -> Self:
        """Describe a planner. The name of a server's model is part of its identity."""
        stored = stable_dump(settings, exclude={"model", "timeout"})
        return cls(name=name, identity=identity, settings=redacted(stored), model=model)

    @property
    def inputs(self) -> dict[str, Any]:
        """What binds an output folder to the planner, so that no other results mix in."""
        return {SECTION: {"identity": self.identity, **self.settings}}

    @property
    def in_words(self) -> str:
        """Sentences on who named the subtasks, and how that went."""
        given = (
            f"{SECTION}.{key}={json.dumps(one, ensure_ascii=False)}" for key, one in self.settings.items()
        )
        named = f"The subtasks came from {self.name}, with {', '.join(given)}."
        return f"{named} {self.answers.in_words}" if self.answers else named

    @property
    def has_failed(self) -> bool:
        """Whether some question got no reply, so that a repeat runs its episode again."""
        return bool(self.answers and self.answers.failed)


class BaseVerdict(Schema):
    """A verdict is the outcome of an evaluation, as results.json stores it. Every kind has these fields."""

    version: int = 1
    best: str  # the first of the ranking
    policies: dict[str, PolicyRecord] = {}  # noqa: RUF012 (by their names; pydantic copies it)
    overrides: dict[str, dict[str, Any]] = {}  # noqa: RUF012 (inference settings that differ from the files')
    conversions: dict[str, list[str]] = {}  # noqa: RUF012 (by policy: what was converted, in words)

    @property
    def conversions_in_words(self) -> list[str]:
        """A sentence for each set of conversions, which names its policies unless all have it."""
        if not self.conversions:
            return []
        by_phrases: dict[str, list[str]] = {}
        for name, phrases in self.conversions.items():
            by_phrases.setdefault("; ".join(phrases), []).append(name)
        short = short_names(self.policies.keys() | self.conversions.keys())
        sentences = []
        for listed, names in by_phrases.items():
            whom = "" if len(names) == len(short) else f" for {', '.join(short[name] for name in names)}"
            sentences.append(f"Converted exactly{whom}: {listed}.")
        return sentences


class Verdict(BaseVerdict):
    """This verdict ranks policies by the episodes that they solve."""

    scores: list[Score]
    ranking: list[Standing]
    selected: bool  # the best was found by --select, and its scores are from fresh seeds
    setups: dict[str, list[Setup]] = {}  # noqa: RUF012 (pydantic copies it)
    faults: dict[str, int] = {}  # noqa: RUF012
    missing_episodes: int = 0  # given up after repeated faults, and in no score
    suite_name: str = ""
    suite: dict[str, Any] = {}  # noqa: RUF012
    planner: PlannerRecord | None = None

    @property
    def models(self) -> list[PolicyRecord]:
        """The records of the policies, and of the planner above them."""
        planner = self.planner.model if self.planner else None
        return [*self.policies.values(), *([planner] if planner else [])]

    @property
    def has_best(self) -> bool:
        """Whether the first of the ranking solves anything."""
        return self.ranking[0].successes > 0

    @property
    def options(self) -> list[str]:
        """The suite's options that change pictures or outcomes, each as `--set` takes it."""
        given = {f"simulator.{key}": value for key, value in self.suite.get("simulator", {}).items()}
        if self.suite.get("end_at_success"):
            given = {"end_at_success": True} | given
        return [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in given.items()]

    def in_words(self, standing: Standing) -> str:
        """Return a standing's verdict as tables show it."""
        return standing.verdict if self.has_best or standing.successes else "solves nothing"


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


def short_names(checkpoints: Iterable[str]) -> dict[str, str]:
    """Shorten each path to as few last folders as tell them all apart. A server keeps its address."""
    paths = {name: _path_parts(name) for name in checkpoints}
    for depth in range(1, max(map(len, paths.values()))):
        names = {name: "/".join(parts[-depth:]) for name, parts in paths.items()}
        if len(set(names.values())) == len(names):
            return names
    return {name: name for name in paths}


def _path_parts(name: str) -> list[str]:
    if is_address(name):
        return [name]
    return [part for part in PurePosixPath(name).parts if part != "checkpoints"]
