"""report.html: one self-contained page with the ranking, curves, scores, latency and videos."""

import base64
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from embodia.eval import results
from embodia.eval.results import Entry, Row
from embodia.eval.verdict import Score, Verdict, by_cell, short_names
from embodia.platform import pages
from embodia.policies.lineage import Training

REPORT = "report.html"
_FILMED_CHECKPOINTS = 3
_MOST_VIDEOS = 60


def worth_a_film(verdict: Verdict, scored: Mapping[str, Sequence[Row]], each: int) -> list[Row]:
    """The first successes and failures: of the best in every variation, and of the next in the first."""
    chosen = []
    for standing in verdict.ranking[:_FILMED_CHECKPOINTS]:
        tasks = set()
        for (task, _), rows in by_cell(scored[standing.checkpoint]).items():
            if standing.verdict == "best" or task not in tasks:
                chosen += [
                    row for won in (True, False) for row in [r for r in rows if r.success == won][:each]
                ]
            tasks.add(task)
    return chosen[: _MOST_VIDEOS * each]


def write(
    out: Path,
    verdict: Verdict,
    scored: Mapping[str, Sequence[Row]],
    entries: Sequence[Entry],
    filmed: Sequence[Row],
    runs: Mapping[str, Path],
) -> Path:
    """`scored` has each checkpoint's rows, and `runs` its training run, if it has one."""
    from embodia.eval import charts

    films: dict[str, dict[str, list]] = defaultdict(lambda: defaultdict(list))
    for row in filmed:
        if (file := results.video_file(out, row)).exists():
            films[row.checkpoint][row.task].append((row, _data_url("video/mp4", file.read_bytes())))
    grids: dict[str, dict[str, dict[str, Score]]] = defaultdict(lambda: defaultdict(dict))
    for score in verdict.scores:
        grids[score.checkpoint][score.task][score.variation] = score
    seeds = [row.seed for row in scored[verdict.best]]
    pages.write(
        out / REPORT,
        Path(__file__).with_suffix(".html"),
        title=verdict.suite_name,
        verdict=verdict,
        names=short_names(grids),
        seeds=(min(seeds), max(seeds)),
        grids=grids,
        variations=list(dict.fromkeys(score.variation for score in verdict.scores)),
        latencies={name: _latency(entries, rows[0].identity) for name, rows in scored.items() if rows},
        charts={
            name: _data_url("image/svg+xml", svg) for name, svg in charts.draw(verdict.ranking, runs).items()
        },
        films=films,
        trainings=_trainings(verdict),
        faults=[entry for entry in entries if entry.fault],
    )
    return out / REPORT


def _trainings(verdict: Verdict) -> list[Training]:
    """The latest of each run."""
    made = (one.training for policy in verdict.policies.values() for one in policy.ancestry())
    return list({training.run: training for training in made if training}.values())


def _latency(entries: Sequence[Entry], identity: str) -> list[float]:
    """The median and the 95th percentile in milliseconds, if a policy was asked at all."""
    seconds = [one for entry in entries if entry.identity == identity for one in entry.latencies]
    return (1000 * np.percentile(seconds, [50, 95])).tolist() if seconds else []


def _data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
