"""This module draws the report's curves of success and loss over training, as SVG."""

import io
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from embodia.eval.verdict import Standing, short_names
from embodia.platform.storage.files import Journal

_POINTS_PER_CURVE = 150
_STYLE: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "font.size": 9}


def draw(ranking: Sequence[Standing], runs: Mapping[str, Path]) -> dict[str, bytes]:
    """Return the charts by title. `runs` has the training run of each checkpoint that is part of one."""
    if not runs:
        return {}
    names = short_names(map(str, runs.values()))
    standings_by_run = defaultdict(list)
    for standing in sorted(ranking, key=lambda standing: standing.step or 0):
        if standing.checkpoint in runs:
            run_name = names[str(runs[standing.checkpoint])]
            standings_by_run[run_name].append(standing)
    metrics_by_run = {}
    for run in dict.fromkeys(runs.values()):
        rows = _metrics(run)
        if rows:
            metrics_by_run[names[str(run)]] = rows
    with rc_context(_STYLE):
        charts = {"Success over training": _success_chart(standings_by_run)}
        if metrics_by_run:
            charts["Training loss"] = _loss_chart(metrics_by_run)
    return charts


def _success_chart(standings_by_run: Mapping[str, Sequence[Standing]]) -> bytes:
    """Draw each run's success rate with its 95% interval, and dotted, its rate at the episodes' last step."""
    axes = _axes("episodes solved")
    at_end_label = _label("at the last step") if len(standings_by_run) == 1 else None
    for run, standings in standings_by_run.items():
        steps = [standing.step for standing in standings]
        rates = np.array([standing.rate for standing in standings])
        intervals = np.array([standing.ci95 for standing in standings])
        errors = np.abs(intervals.T - rates)
        line = axes.errorbar(steps, rates, errors, marker="o", capsize=3, label=_label(run))[0]
        if all(standing.successes_at_end is not None for standing in standings):
            rates_at_end = [(standing.successes_at_end or 0) / standing.episodes for standing in standings]
            axes.plot(steps, rates_at_end, ".:", color=line.get_color(), label=at_end_label)
    axes.set_ylim(-0.03, 1.03)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _as_svg(axes)


def _metrics(run: Path) -> list[dict[str, Any]]:
    """Read the metrics of a run's steps whose loss was finite."""
    return [row for row in Journal(run / "metrics.jsonl").unread() if row["loss"] is not None]


def _loss_chart(metrics_by_run: Mapping[str, Sequence[dict[str, Any]]]) -> bytes:
    """Draw each run's training loss, averaged over bins of steps, and its held-out loss as circles."""
    axes = _axes("loss")
    for run, rows in metrics_by_run.items():
        points = np.array([(row["step"], row["loss"]) for row in rows])
        bins = np.array_split(points, min(len(points), _POINTS_PER_CURVE))
        means = [points_in_bin.mean(axis=0) for points_in_bin in bins]
        (line,) = axes.plot(*np.transpose(means), label=_label(run))
        held_out = [(row["step"], row["held_out_loss"]) for row in rows if row.get("held_out_loss")]
        if held_out:
            label = _label(f"{run}, held out")
            axes.plot(*np.transpose(held_out), "o", color=line.get_color(), fillstyle="none", label=label)
    axes.set_ylim(bottom=0)
    return _as_svg(axes)


def _label(text: str) -> str:
    """Put a space before a legend's text, because matplotlib hides one that starts with an underscore."""
    return f" {text}"


def _axes(y_label: str) -> Any:
    axes: Any = Figure(figsize=(4.8, 3), layout="constrained").subplots()
    axes.set(xlabel="training step", ylabel=y_label)
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.grid(alpha=0.25)
    return axes


def _as_svg(axes: Any) -> bytes:
    axes.legend(frameon=False)
    svg = io.BytesIO()
    axes.figure.savefig(svg, format="svg", metadata={"Date": None})
    return svg.getvalue()
