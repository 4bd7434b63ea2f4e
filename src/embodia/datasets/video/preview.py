"""This module makes the preview of an episode for a page: strips of a few frames, and line plots."""

import base64
import io
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
from PIL import Image

_MOST_FRAMES = 8  # in a strip
_MOST_PIXELS = 320  # on either side of a frame that `watch` keeps
_MOST_PLOTS = 24
_MOST_LINES = 16  # in a plot
_MOST_POINTS = 400  # in a line
_BOX = 1000  # the width and the height of a plot, in SVG units


@dataclass(frozen=True)
class Plot:
    """A plot shows the columns of one stream over time, ready to be drawn as SVG."""

    title: str
    low: float  # the value at the bottom
    high: float  # the value at the top
    rows: int  # the length of the stream
    lines: list[tuple[str, str]]  # each column's name, and its polyline's points in a box of 1000 by 1000


@dataclass
class Preview:
    """A preview collects the strips and the plots of one episode."""

    # Each camera's strip holds a few frames, each as its step and a JPEG file in base64.
    strips: dict[str, list[tuple[int, str]]] = field(default_factory=dict)
    plots: list[Plot] = field(default_factory=list)

    def add_strip(self, camera: str, frames: Mapping[int, Image.Image]) -> None:
        """Add a strip of evenly spaced ones among `frames`, which are keyed by their step."""
        steps = list(frames)
        indices = np.linspace(0, len(steps) - 1, _MOST_FRAMES).round().astype(int)
        chosen = dict.fromkeys(steps[index] for index in indices)
        self.strips[camera] = [(step, _base64_jpeg(frames[step])) for step in chosen]

    def watch(self, title: str, pictures: Iterable[np.ndarray], count: int) -> Iterator[np.ndarray]:
        """Yield `count` pictures, each uint8 [height, width, 3], and add a strip of a few after the last."""
        steps = set(np.linspace(0, count - 1, _MOST_FRAMES).round().astype(int).tolist())
        frames = {}
        for step, picture in enumerate(pictures):
            if step in steps:
                frames[step] = Image.fromarray(picture)
                frames[step].thumbnail((_MOST_PIXELS, _MOST_PIXELS))
            yield picture
        self.add_strip(title, frames)

    def add_frames(self, title: str, pictures: Iterable[np.ndarray], count: int) -> None:
        """Add a strip of a few evenly spaced pictures from among the first `count`."""
        deque(self.watch(title, islice(pictures, count), count), maxlen=0)

    def add_plot(self, title: str, values: np.ndarray, names: Sequence[str]) -> None:
        """Plot `values`, [rows, columns], unless none is finite or the preview is full.

        `names` labels the columns. If it is empty, they are numbered.
        """
        if values.shape[1] > _MOST_LINES:
            title += f" (the first {_MOST_LINES} columns)"
        values = values[:, :_MOST_LINES].astype(np.float64)
        if len(self.plots) == _MOST_PLOTS or not np.isfinite(values).any():
            return
        low = values[np.isfinite(values)].min()
        high = values[np.isfinite(values)].max()
        middle = (high + low) / 2
        heights = _BOX / 2 - _BOX * (values - middle) / (high - low or 1)  # in SVG, y grows downwards
        lines = []
        for index, column in enumerate(heights.T):
            name = names[index] if names else str(index)
            lines.append((name, _polyline_points(column)))
        self.plots.append(Plot(title, low, high, len(values), lines))


def _base64_jpeg(image: Image.Image) -> str:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=85)
    return base64.b64encode(file.getvalue()).decode()


def _polyline_points(heights: np.ndarray) -> str:
    """Return the lowest and the highest point of each stretch, so that a spike shows in a long episode."""
    finite_rows = np.flatnonzero(np.isfinite(heights))
    if not len(finite_rows):
        return ""
    extreme_rows = set()
    for rows in np.array_split(finite_rows, min(len(finite_rows), _MOST_POINTS // 2)):
        extreme_rows.add(rows[np.argmin(heights[rows])])
        extreme_rows.add(rows[np.argmax(heights[rows])])
    last_row = max(len(heights) - 1, 1)
    return " ".join(f"{_BOX * row / last_row:.0f},{heights[row]:.0f}" for row in sorted(extreme_rows))
