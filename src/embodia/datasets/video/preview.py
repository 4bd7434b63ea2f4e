"""This module makes the preview of an episode for a page: strips of a few frames, and line plots."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

_FRAMES, _PLOTS, _LINES, _POINTS = 8, 24, 16, 400  # at most


@dataclass(frozen=True)
class Plot:
    title: str
    low: float
    high: float
    rows: int
    lines: list[tuple[str, str]]  # a name, and points in a box of 1000 by 1000


@dataclass
class Preview:
    strips: dict[str, list[tuple[int, str]]] = field(default_factory=dict)  # each frame's step and JPEG
    plots: list[Plot] = field(default_factory=list)

    def add_strip(self, camera: str, frames: Mapping[int, Image.Image]) -> None:
        steps = list(frames)
        chosen = dict.fromkeys(steps[i] for i in np.linspace(0, len(steps) - 1, _FRAMES).round().astype(int))
        self.strips[camera] = [(step, _jpeg(frames[step])) for step in chosen]

    def add_plot(self, title: str, values: np.ndarray, names: Sequence[str]) -> None:
        if values.shape[1] > _LINES:
            title += f" (the first {_LINES} columns)"
        values = values[:, :_LINES].astype(np.float64)
        if len(self.plots) == _PLOTS or not np.isfinite(values).any():
            return
        low, high = values[np.isfinite(values)].min(), values[np.isfinite(values)].max()
        heights = 500 - 1000 * (values - (high + low) / 2) / (high - low or 1)
        lines = [(names[i] if names else str(i), _points(column)) for i, column in enumerate(heights.T)]
        self.plots.append(Plot(title, low, high, len(values), lines))


def _jpeg(image: Image.Image) -> str:
    image.save(data := io.BytesIO(), "JPEG", quality=85)
    return base64.b64encode(data.getvalue()).decode()


def _points(heights: np.ndarray) -> str:
    """Of each stretch the lowest and the highest, so that a single spike shows in a long episode."""
    known = np.flatnonzero(np.isfinite(heights))
    stretches = np.array_split(known, min(len(known), _POINTS // 2)) if len(known) else []
    rows = sorted({rows[pick(heights[rows])] for rows in stretches for pick in (np.argmin, np.argmax)})
    return " ".join(f"{1000 * row / max(len(heights) - 1, 1):.0f},{heights[row]:.0f}" for row in rows)
