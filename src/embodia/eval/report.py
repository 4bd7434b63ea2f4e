"""report.html: one self-contained page of scores, curves and rollouts."""

import base64
import io
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from embodia.eval import results
from embodia.eval.results import Row, Score
from embodia.eval.suite import Suite
from embodia.platform.files import Journal, replacing

REPORT = "report.html"
_POINTS_PER_CURVE = 150
_STYLE: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "font.size": 9}


def write(out: Path, suite: Suite, rows: Sequence[Row], scores: Sequence[Score]) -> Path:
    names = results.short_names(score.checkpoint for score in scores)
    films = defaultdict(list)
    for row in rows:
        if row.video and (out / row.video).exists():
            films[row.checkpoint].append((row, _data_url("video/mp4", (out / row.video).read_bytes())))
    with rc_context(_STYLE):
        charts = {"Success over training": _success_chart(scores), "Training loss": _loss_chart(scores)}
    templates = jinja2.Environment(loader=jinja2.PackageLoader("embodia.eval", "."), autoescape=True)
    page = templates.get_template("report.html.jinja").render(
        suite=suite, scores=scores, best=results.best(scores), names=names, films=films, charts=charts
    )
    with replacing(out / REPORT) as scratch:
        scratch.write_text(page, encoding="utf-8")
    return out / REPORT


def _success_chart(scores: Sequence[Score]) -> str:
    lines = defaultdict(list)
    for score in sorted(scores, key=lambda score: score.step):
        lines[score.run, score.task].append(score)
    axes = _axes("episodes solved")
    for (run, task), line in lines.items():
        rates, intervals = np.array([s.rate for s in line]), np.array([s.ci95 for s in line]).T
        steps, errors = [s.step for s in line], np.abs(intervals - rates)
        axes.errorbar(steps, rates, errors, marker="o", capsize=3, label=f"{run.name}, {task}")
    axes.set_ylim(-0.03, 1.03)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _as_picture(axes)


def _metrics(run: Path) -> list[dict[str, Any]]:
    return [row for row in Journal(run / "metrics.jsonl").unread() if row["loss"] is not None]


def _loss_chart(scores: Sequence[Score]) -> str | None:
    runs = dict.fromkeys(score.run for score in scores)
    curves = {run: rows for run in runs if (rows := _metrics(run))}
    if not curves:
        return None
    axes = _axes("loss")
    for run, rows in curves.items():
        points = np.array([(row["step"], row["loss"]) for row in rows])
        means = [some.mean(axis=0) for some in np.array_split(points, min(len(points), _POINTS_PER_CURVE))]
        (line,) = axes.plot(*np.transpose(means), label=run.name)
        if held := [(row["step"], row["held_out_loss"]) for row in rows if row.get("held_out_loss")]:
            axes.plot(
                *np.transpose(held),
                "o",
                color=line.get_color(),
                fillstyle="none",
                label=f"{run.name}, held out",
            )
    axes.set_ylim(bottom=0)
    return _as_picture(axes)


def _axes(label: str) -> Any:
    axes = Figure(figsize=(4.8, 3), layout="constrained").subplots()
    axes.set(xlabel="training step", ylabel=label)
    axes.grid(alpha=0.25)
    return axes


def _as_picture(axes: Any) -> str:
    axes.legend(frameon=False)
    svg = io.BytesIO()
    axes.figure.savefig(svg, format="svg", metadata={"Date": None})
    return _data_url("image/svg+xml", svg.getvalue())


def _data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
