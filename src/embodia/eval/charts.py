"""This module draws the report's curves over training, and its plots of actions, as SVG."""

import io
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from embodia.eval.error_verdict import ErrorScore, ErrorVerdict
from embodia.eval.verdict import Standing, short_names
from embodia.platform.storage.files import Journal

_POINTS_PER_CURVE = 150
_GREY = "#8a94a0"
_STYLE: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "font.size": 9}


@rc_context(_STYLE)
def of_success(ranking: Sequence[Standing], runs: Mapping[str, Path]) -> dict[str, bytes]:
    """Draw each run's success rate with its 95% interval, and dotted, its rate at the episodes' last step.

    `runs` has the training run of each checkpoint that is part of one. The chart comes under its title.
    """
    standings_by_run = _by_run(ranking, runs)
    if not standings_by_run:
        return {}
    axes = _axes("episodes solved")
    for run, standings in standings_by_run.items():
        steps = [standing.step for standing in standings]
        rates = np.array([standing.rate for standing in standings])
        errors = np.abs(np.array([standing.ci95 for standing in standings]).T - rates)
        line = axes.errorbar(steps, rates, errors, marker="o", capsize=3, label=_label("at any step", run))[0]
        if all(standing.successes_at_end is not None for standing in standings):
            rates_at_end = [(standing.successes_at_end or 0) / standing.episodes for standing in standings]
            label = None if run else _label("at the last step")
            axes.plot(steps, rates_at_end, ".:", color=line.get_color(), label=label)
    axes.set_ylim(-0.03, 1.03)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return {"Success over training": _as_svg(axes)}


@rc_context(_STYLE)
def of_errors(verdict: ErrorVerdict, runs: Mapping[str, Path]) -> dict[str, bytes]:
    """Draw each run's action error with its 95% interval, and the baselines as level lines."""
    scores_by_run = _by_run([score for score in verdict.scores if score.action_error is not None], runs)
    if not scores_by_run:
        return {}
    axes = _axes("action error")
    for run, scores in scores_by_run.items():
        errors = np.array([score.action_error for score in scores])
        intervals = np.array([score.ci95 or (score.action_error,) * 2 for score in scores])
        steps = [score.step for score in scores]
        label = _label("held-out error", run)
        axes.errorbar(steps, errors, np.abs(intervals.T - errors), marker="o", capsize=3, label=label)
    for (name, baseline), style in zip(verdict.baselines.items(), ("--", ":"), strict=True):
        axes.axhline(baseline.action_error, color=_GREY, linestyle=style, label=name.replace("_", " "))
    axes.set_ylim(bottom=0)
    return {"Action error over training": _as_svg(axes)}


@rc_context(_STYLE)
def of_actions(
    recorded: np.ndarray,
    predicted: Sequence[np.ndarray],
    joints: Sequence[str],
    units: Sequence[str],
    fps: float,
) -> list[bytes]:
    """Draw a plot for each column of an episode's actions, with each policy's prediction over the record.

    The page has the legend, which would hide the lines of so small a plot.
    """
    seconds = np.arange(len(recorded)) / fps
    plots = []
    for column, (joint, unit) in enumerate(zip(joints, units, strict=True)):
        figure = Figure(figsize=(3.6, 2))
        axes: Any = figure.add_axes((0.17, 0.21, 0.8, 0.66), xlabel="seconds")
        axes.set_title(joint if unit == "unknown" else f"{joint} ({unit})", loc="left", fontsize="medium")
        axes.grid(alpha=0.25)
        axes.plot(seconds, recorded[:, column], color=_GREY, linewidth=2.5)
        for actions in predicted:
            axes.plot(seconds, actions[:, column], linewidth=1.1)
        plots.append(_as_svg(axes, legend=False))
    return plots


def _by_run[Row: (Standing, ErrorScore)](
    rows: Sequence[Row], runs: Mapping[str, Path]
) -> dict[str, list[Row]]:
    """Group checkpoints under their run's name, in the order of their steps."""
    names = _run_names(runs)
    rows_by_run = defaultdict(list)
    for row in sorted(rows, key=lambda row: row.step or 0):
        if row.checkpoint in runs:
            rows_by_run[names[runs[row.checkpoint]]].append(row)
    return rows_by_run


def _run_names(runs: Mapping[str, Path]) -> dict[Path, str]:
    """Name each run. A lone one gets no name, as its folder's, such as "train", would only mislead."""
    folders = list(dict.fromkeys(runs.values()))
    if len(folders) <= 1:
        return dict.fromkeys(folders, "")
    names = short_names(map(str, folders))
    return {folder: names[str(folder)] for folder in folders}


def _metrics(run: Path) -> list[dict[str, Any]]:
    """Read the metrics of a run's steps whose loss was finite."""
    return [row for row in Journal(run / "metrics.jsonl").unread() if row["loss"] is not None]


@rc_context(_STYLE)
def of_loss(runs: Mapping[str, Path]) -> dict[str, bytes]:
    """Draw each run's training loss, averaged over bins of steps, and its held-out loss as circles."""
    metrics_by_run = {name: _metrics(folder) for folder, name in _run_names(runs).items()}
    metrics_by_run = {name: rows for name, rows in metrics_by_run.items() if rows}
    if not metrics_by_run:
        return {}
    axes = _axes("loss")
    for run, rows in metrics_by_run.items():
        points = np.array([(row["step"], row["loss"]) for row in rows])
        bins = np.array_split(points, min(len(points), _POINTS_PER_CURVE))
        means = [points_in_bin.mean(axis=0) for points_in_bin in bins]
        (line,) = axes.plot(*np.transpose(means), label=_label("on training data", run))
        held_out = [(row["step"], row["held_out_loss"]) for row in rows if row.get("held_out_loss")]
        if held_out:
            label = _label("on held-out data", run)
            axes.plot(*np.transpose(held_out), "o", color=line.get_color(), fillstyle="none", label=label)
    axes.set_ylim(bottom=0)
    return {"Loss": _as_svg(axes)}


def _label(text: str, run: str = "") -> str:
    """Return a legend's text after a space, because matplotlib hides one that starts with an underscore."""
    return f" run {run}, {text}" if run else f" {text}"


def _axes(y_label: str) -> Any:
    axes: Any = Figure(figsize=(4.8, 3), layout="constrained").subplots()
    axes.set(xlabel="training step", ylabel=y_label)
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.grid(alpha=0.25)
    return axes


def _as_svg(axes: Any, legend: bool = True) -> bytes:
    if legend:
        axes.legend(frameon=False, fontsize="small")
    svg = io.BytesIO()
    axes.figure.savefig(svg, format="svg", metadata={"Date": None})
    return svg.getvalue()
