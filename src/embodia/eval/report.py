"""This module writes report.html, a self-contained page with a ranking, curves, and videos or plots."""

import base64
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from embodia.eval import results
from embodia.eval.error_verdict import ErrorVerdict
from embodia.eval.judging import by_cell
from embodia.eval.results import Entry, Row
from embodia.eval.trials import TrialVerdict
from embodia.eval.verdict import BaseVerdict, Score, Verdict, short_names
from embodia.platform import pages
from embodia.policies.lineage import Training

REPORT = "report.html"
_SVG = "image/svg+xml"
_CHECKPOINTS_WITH_VIDEOS = 3
_MOST_VIDEOS = 60  # for each one of a suite's `videos`

type _Video = tuple[Row, str]  # an episode, and its video as a data URL


def episodes_to_show(verdict: Verdict, scored: Mapping[str, Sequence[Row]], each: int) -> list[Row]:
    """Choose the episodes to show as videos: `each` successes of a task, and as many failures.

    Successes that last to the episode's end go first. The best checkpoint is shown in every variation
    of a task, and the runners-up in the first only.
    """
    chosen = []
    for standing in verdict.ranking[:_CHECKPOINTS_WITH_VIDEOS]:
        shown_tasks = set()
        for (task, _), rows in by_cell(scored[standing.checkpoint]).items():
            if standing.checkpoint == verdict.best or task not in shown_tasks:
                solved = [row for row in rows if row.success]
                chosen += sorted(solved, key=lambda row: row.success_at_end is False)[:each]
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
    return _write(
        out,
        "report_success.html",
        verdict,
        charts.of_success(verdict.ranking, runs) | charts.of_loss(runs),
        title=verdict.suite_name,
        names=short_names(grids),
        seeds=(min(seeds), max(seeds)),
        grids=grids,
        variations=list(dict.fromkeys(score.variation for score in verdict.scores)),
        latencies={name: _latency(entries, rows[0].identity) for name, rows in scored.items() if rows},
        videos=_videos(out, shown),
        faults=[entry for entry in entries if entry.fault],
    )


def write_errors(
    out: Path,
    verdict: ErrorVerdict,
    episodes: Mapping[str, tuple[np.ndarray, Sequence[np.ndarray]]],
    fps: float,
    runs: Mapping[str, Path],
) -> Path:
    """Write the report of an evaluation on recorded data into `out`, and return its path.

    `episodes` has the recorded actions of each episode to plot, with those of the two best policies.
    """
    from embodia.eval import charts

    names = short_names(score.checkpoint for score in verdict.scores)
    plots = {}
    for title, (recorded, predicted) in episodes.items():
        svgs = charts.of_actions(recorded, predicted, verdict.joints, verdict.units, fps)
        plots[title] = [_data_url(_SVG, svg) for svg in svgs]
    curves = charts.of_errors(verdict, runs) | charts.of_loss(runs)
    title = PurePosixPath(verdict.data).name
    return _write(out, "report_errors.html", verdict, curves, title=title, names=names, plots=plots)


def write_trials(out: Path, verdict: TrialVerdict) -> Path:
    """Write the report on trials into `out`, and return its path."""
    tasks: dict[str, dict[str, Score]] = defaultdict(dict)
    for score in verdict.scores:
        tasks[score.task][score.checkpoint] = score
    title = "blind trials" if verdict.policies else PurePosixPath(verdict.table).name
    return _write(out, "report_trials.html", verdict, {}, title=title, names=verdict.names, tasks=tasks)


def _write(out: Path, template: str, verdict: BaseVerdict, svgs: Mapping[str, bytes], **values: Any) -> Path:
    pages.write(
        out / REPORT,
        Path(__file__).with_name(template),
        verdict=verdict,
        charts={title: _data_url(_SVG, svg) for title, svg in svgs.items()},
        trainings=_trainings(verdict),
        **values,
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


def _trainings(verdict: BaseVerdict) -> list[Training]:
    """Return one record for each training run behind the policies: the last that their ancestries give."""
    by_run = {
        training.run: training for policy in verdict.policies.values() for training in policy.trainings()
    }
    return list(by_run.values())


def _latency(entries: Sequence[Entry], identity: str) -> list[float]:
    """Return a policy's median and 95th percentile in milliseconds, or nothing if it was never asked."""
    seconds = [latency for entry in entries if entry.identity == identity for latency in entry.latencies]
    return (1000 * np.percentile(seconds, [50, 95])).tolist() if seconds else []


def _data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
