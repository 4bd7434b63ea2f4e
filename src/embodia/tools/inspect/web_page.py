"""The page that `inspect` writes: one file, with no script and nothing to fetch."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from embodia.errors import InputError
from embodia.platform import pages
from embodia.platform.storage.blocks import open_seekable

_TEMPLATE = Path(__file__).with_suffix(".html")
_MARK = b'<meta name="generator" content="embodia inspect">'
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


def check_free(page: Path) -> None:
    if page.is_file():
        with open_seekable(page) as file:
            if _MARK in file.read(200):
                return
    if page.exists():
        raise InputError(f"{page} exists, and `embodia inspect` did not make it. Choose another path.")


def write(page: Path, summary: Mapping[str, Any], previews: Sequence[tuple[Any, Preview]]) -> None:
    try:
        pages.write(page, _TEMPLATE, **summary, previews=previews)
    except OSError as error:
        raise InputError(
            f"{page} cannot be written ({error.strerror}). Choose another with --out."
        ) from error
