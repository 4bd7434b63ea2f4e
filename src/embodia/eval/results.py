"""One stored row for each episode, and the scores that are computed from the rows."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from scipy.stats import binomtest

from embodia.platform.files import Journal, parse_stored
from embodia.schema import Schema

ROWS = "episodes.jsonl"
SUMMARY = "results.json"
NOMINAL = "nominal"  # the variation that changes nothing


class Row(Schema):
    version: int = 1
    checkpoint: str
    identity: str  # of the checkpoint's contents
    step: int
    task: str
    variation: str = NOMINAL
    seed: int
    success: bool  # at any step
    steps: int
    video: str | None  # relative to the results' folder


class Score(Schema):
    checkpoint: str
    step: int
    task: str
    variation: str
    episodes: int
    successes: int
    ci95: tuple[float, float]  # Wilson's interval

    @property
    def rate(self) -> float:
        return self.successes / self.episodes

    @property
    def run(self) -> Path:
        return Path(self.checkpoint).parent.parent


def read_rows(folder: Path) -> list[Row]:
    return [parse_stored(folder / ROWS, values, Row) for values in Journal(folder / ROWS).unread()]


def score(rows: Iterable[Row]) -> list[Score]:
    """In the order of the rows."""
    outcomes = defaultdict(list)
    for row in rows:
        outcomes[row.checkpoint, row.step, row.task, row.variation].append(row.success)
    return [
        Score(
            checkpoint=checkpoint,
            step=step,
            task=task,
            variation=variation,
            episodes=len(found),
            successes=sum(found),
            ci95=tuple(binomtest(sum(found), len(found)).proportion_ci(method="wilson")),
        )
        for (checkpoint, step, task, variation), found in outcomes.items()
    ]


def best(scores: Iterable[Score]) -> str:
    """The checkpoint with the most successes. Of equals, the one that trained longest."""
    totals: dict[tuple[int, str], int] = defaultdict(int)
    for one in scores:
        totals[one.step, one.checkpoint] += one.successes
    return max(totals, key=lambda key: (totals[key], key))[1]


def summary(scores: list[Score]) -> dict[str, Any]:
    return {"version": 1, "scores": [one.model_dump(mode="json") for one in scores], "best": best(scores)}


def short_names(checkpoints: Iterable[str]) -> dict[str, str]:
    """As few of each path's last folders as tell the checkpoints apart."""
    paths = {name: [part for part in Path(name).parts if part != "checkpoints"] for name in checkpoints}
    for depth in range(1, max(map(len, paths.values()))):
        names = {name: "/".join(parts[-depth:]) for name, parts in paths.items()}
        if len(set(names.values())) == len(names):
            return names
    return {name: name for name in paths}
