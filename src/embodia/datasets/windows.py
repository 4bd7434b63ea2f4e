"""Windows: the stretches of an episode that a policy trains on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

import numpy as np

from embodia.datasets.dataset import Dataset
from embodia.datasets.episode import ACTION, STATE
from embodia.datasets.video import decoding


@dataclass(frozen=True)
class WindowShape:
    """At frame k, a window has pictures k-past..k+future, states k-past..k and actions k..k+actions-1."""

    past: int
    future: int
    actions: int
    padded: bool  # whether it may run over its episode's end, where the last row repeats

    @property
    def reach(self) -> int:
        """How many frames must follow k."""
        return 0 if self.padded else max(self.future, self.actions - 1)


class Span:
    """Frames first..last of an episode, which neighbouring windows share. Each is decoded once at most."""

    def __init__(self, dataset: Dataset, episode: int, first: int, last: int) -> None:
        self.dataset, self.episode, self.first, self.last = dataset, episode, first, last
        self._decoded: dict[str, np.ndarray] = {}

    def pictures(self, camera: str) -> np.ndarray:
        if camera not in self._decoded:
            frames = decoding.room_for(self.last - self.first + 1, *self.dataset.picture_size(camera))
            low, high = max(self.first, 0), min(self.last + 1, self.dataset.lengths[self.episode])
            start, stop = low - self.first, high - self.first
            self.dataset.decode(camera, self.episode, low, frames[start:stop])
            frames[:start], frames[stop:] = frames[start], frames[stop - 1]
            self._decoded[camera] = frames
        return self._decoded[camera]


@dataclass(frozen=True)
class Window:
    span: Span
    frame: int
    shape: WindowShape

    @property
    def dataset(self) -> Dataset:
        return self.span.dataset

    @property
    def episode(self) -> int:
        return self.span.episode

    @property
    def task(self) -> str:
        return self.dataset.tasks[int(self.rows("task_index", 0, 1)[0])]

    @cached_property
    def states(self) -> np.ndarray:
        return self.rows(STATE, -self.shape.past, 1)

    @cached_property
    def actions(self) -> np.ndarray:
        return self.rows(ACTION, 0, self.shape.actions)

    def pictures(self, camera: str) -> np.ndarray:
        """[past + 1 + future, height, width, 3]"""
        now = self.frame - self.span.first
        return self.span.pictures(camera)[now - self.shape.past : now + self.shape.future + 1]

    def until_now(self) -> "Window":
        """Return this window without its future pictures, which are then never decoded."""
        span = Span(self.dataset, self.episode, self.frame - self.shape.past, self.frame)
        return Window(span, self.frame, replace(self.shape, future=0))

    def rows(self, key: str, start: int, stop: int) -> np.ndarray:
        """Counted from frame k. Outside the episode, its first or last row repeats."""
        last = self.dataset.lengths[self.episode] - 1
        frames = np.minimum(np.maximum(np.arange(self.frame + start, self.frame + stop), 0), last)
        return self.dataset.rows[key][self.dataset.first_rows[self.episode] + frames]


class Windows:
    """The windows in some stretches of a data set, numbered in order. It keeps nothing per window."""

    def __init__(self, dataset: Dataset, stretches: np.ndarray, shape: WindowShape) -> None:
        """`stretches` has rows of episode, first frame and end."""
        self.dataset, self.shape, self._stretches = dataset, shape, stretches
        self._episodes, self._starts, ends = stretches.T
        counts = np.maximum(ends - self._starts - shape.reach, 0)
        self._ends = np.cumsum(counts)
        self._firsts = self._ends - counts

    def __len__(self) -> int:
        return int(self._ends[-1]) if len(self._ends) else 0

    def take(self, numbers: Sequence[int]) -> list[Window]:
        """Consecutive frames of an episode share one span."""
        stretches = np.searchsorted(self._ends, numbers, side="right")
        frames = (np.asarray(numbers) - self._firsts[stretches] + self._starts[stretches]).tolist()
        places = enumerate(zip(self._episodes[stretches].tolist(), frames, strict=True))
        windows = []
        for (episode, _), run in groupby(places, key=lambda item: (item[1][0], item[1][1] - item[0])):
            starts = [frame for _, (_, frame) in run]
            first, last = starts[0] - self.shape.past, starts[-1] + self.shape.future
            span = Span(self.dataset, episode, first, last)
            windows += [Window(span, frame, self.shape) for frame in starts]
        return windows

    def without(self, episodes: Sequence[int]) -> "Windows":
        return Windows(self.dataset, self._stretches[~np.isin(self._episodes, episodes)], self.shape)

    def spread(self, count: int) -> list[Window]:
        """Up to `count` windows, evenly spaced."""
        return self.take(np.linspace(0, len(self) - 1, min(count, len(self))).astype(int).tolist())
