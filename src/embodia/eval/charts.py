"""The report's curves, as SVG."""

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
    """By title. `runs` has the training run of each checkpoint that is part of one."""
    if not runs:
        return {}
    names = short_names(map(str, runs.values()))
    lines = defaultdict(list)
    for standing in sorted((s for s in ranking if s.checkpoint in runs), key=lambda s: s.step or 0):
        lines[names[str(runs[standing.checkpoint])]].append(standing)
    curves = {names[str(run)]: rows for run in dict.fromkeys(runs.values()) if (rows := _metrics(run))}
    with rc_context(_STYLE):
        return {"Success over training": _success(lines)} | (
            {"Training loss": _loss(curves)} if curves else {}
        )


def _success(lines: Mapping[str, Sequence[Standing]]) -> bytes:
    axes = _axes("episodes solved")
    for run, line in lines.items():
        steps, rates = [s.step for s in line], np.array([s.rate for s in line])
        errors = np.abs(np.array([s.ci95 for s in line]).T - rates)
        colour = axes.errorbar(steps, rates, errors, marker="o", capsize=3, label=f" {run}")[0].get_color()
        if all(s.successes_at_end is not None for s in line):
            at_end = [(s.successes_at_end or 0) / s.episodes for s in line]
            axes.plot(
                steps, at_end, ".:", color=colour, label=" at the last step" if len(lines) == 1 else None
            )
    axes.set_ylim(-0.03, 1.03)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _as_svg(axes)


def _metrics(run: Path) -> list[dict[str, Any]]:
    return [row for row in Journal(run / "metrics.jsonl").unread() if row["loss"] is not None]


def _loss(curves: Mapping[str, Sequence[dict[str, Any]]]) -> bytes:
    axes = _axes("loss")
    for run, rows in curves.items():
        points = np.array([(row["step"], row["loss"]) for row in rows])
        means = [some.mean(axis=0) for some in np.array_split(points, min(len(points), _POINTS_PER_CURVE))]
        # The space is there because matplotlib hides a label that starts with an underscore.
        (line,) = axes.plot(*np.transpose(means), label=f" {run}")
        if held := [(row["step"], row["held_out_loss"]) for row in rows if row.get("held_out_loss")]:
            style = {"color": line.get_color(), "fillstyle": "none", "label": f" {run}, held out"}
            axes.plot(*np.transpose(held), "o", **style)
    axes.set_ylim(bottom=0)
    return _as_svg(axes)


def _axes(label: str) -> Any:
    axes: Any = Figure(figsize=(4.8, 3), layout="constrained").subplots()
    axes.set(xlabel="training step", ylabel=label)
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.grid(alpha=0.25)
    return axes


def _as_svg(axes: Any) -> bytes:
    axes.legend(frameon=False)
    svg = io.BytesIO()
    axes.figure.savefig(svg, format="svg", metadata={"Date": None})
    return svg.getvalue()
