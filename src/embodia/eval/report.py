"""This module writes report.html, a self-contained page with a ranking, curves, latencies and videos."""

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
_CHECKPOINTS_WITH_VIDEOS = 3
_MOST_VIDEOS = 60  # for each one of a suite's `videos`

type _Video = tuple[Row, str]  # an episode, and its video as a data URL


def episodes_to_show(verdict: Verdict, scored: Mapping[str, Sequence[Row]], each: int) -> list[Row]:
    """Choose the episodes to show as videos: a task's first `each` successes, and as many failures.

    The best checkpoint is shown in every variation of a task, and the runners-up in the first only.
    """
    chosen = []
    for standing in verdict.ranking[:_CHECKPOINTS_WITH_VIDEOS]:
        shown_tasks = set()
        for (task, _), rows in by_cell(scored[standing.checkpoint]).items():
            if standing.verdict == "best" or task not in shown_tasks:
                chosen += [row for row in rows if row.success][:each]
                chosen += [row for row in rows if not row.success][:each]
            shown_tasks.add(task)
    return chosen[: _MOST_VIDEOS * each]


def write(
    out: Path,
    verdict: Verdict,
    scored: Mapping[str, Sequence[Row]],
    entries: Sequence[Entry],
    shown: Sequence[Row],
    runs: Mapping[str, Path],
) -> Path:
    """Write the report into `out`, with the videos of the episodes in `shown`, and return its path.

    `scored` has each checkpoint's rows, and `runs` its training run, if it has one.
    """
    from embodia.eval import charts

    grids: dict[str, dict[str, dict[str, Score]]] = defaultdict(lambda: defaultdict(dict))
    for score in verdict.scores:
        grids[score.checkpoint][score.task][score.variation] = score
    seeds = [row.seed for row in scored[verdict.best]]
    svgs = charts.draw(verdict.ranking, runs)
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
        charts={title: _data_url("image/svg+xml", svg) for title, svg in svgs.items()},
        videos=_videos(out, shown),
        trainings=_trainings(verdict),
        faults=[entry for entry in entries if entry.fault],
    )
    return out / REPORT


def _videos(out: Path, rows: Sequence[Row]) -> dict[str, dict[str, list[_Video]]]:
    """Read those of the episodes' videos that exist, and group them by checkpoint and task."""
    videos: dict[str, dict[str, list[_Video]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        file = results.video_file(out, row)
        if file.exists():
            videos[row.checkpoint][row.task].append((row, _data_url("video/mp4", file.read_bytes())))
    return videos


def _trainings(verdict: Verdict) -> list[Training]:
    """Return one record for each training run behind the policies: the last that their ancestries give."""
    by_run = {}
    for policy in verdict.policies.values():
        for ancestor in policy.ancestry():
            if ancestor.training:
                by_run[ancestor.training.run] = ancestor.training
    return list(by_run.values())


def _latency(entries: Sequence[Entry], identity: str) -> list[float]:
    """Return a policy's median and 95th percentile in milliseconds, or nothing if it was never asked."""
    seconds = [latency for entry in entries if entry.identity == identity for latency in entry.latencies]
    return (1000 * np.percentile(seconds, [50, 95])).tolist() if seconds else []


def _data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
