"""This module defines the scores and the ranking that results.json stores, and words them for tables."""

import json
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import Any, Literal, Self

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
    def models(self) -> list[PolicyRecord]:
        """The records of all the models that acted."""
        return list(self.policies.values())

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
        return [*super().models, *([planner] if planner else [])]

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
