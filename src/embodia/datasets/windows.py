"""This module defines windows, which are the short stretches of an episode that a policy trains on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from embodia.datasets.dataset import Dataset
from embodia.datasets.episode import ACTION, STATE
from embodia.datasets.subtasks import Subtask
from embodia.datasets.video import decoding

_GOLDEN_RATIO = (5**0.5 - 1) / 2  # the fractions of its multiples lie evenly between 0 and 1


@dataclass(frozen=True)
class WindowShape:
    """A window's shape says which frames around the present one make up a training sample.

    A window at frame k has the pictures k-past..k+future, the states k-past..k and the actions
    k..k+actions-1, with both ends included. Before the episode's start, its first frame repeats.
    """

    past: int  # the number of earlier frames, with their pictures and states
    future: int  # the number of later pictures
    actions: int  # the number of actions, starting with the present one
    padded: bool  # whether a window may run over its episode's end, where the last frame repeats

    @property
    def reach(self) -> int:
        """The number of frames that must follow the present one."""
        return 0 if self.padded else max(self.future, self.actions - 1)


class Span:
    """A span holds the pictures that neighbouring windows share, so that each is decoded once at most.

    It covers the frames `first` to `last` of an episode, both included. They may reach beyond `bounds`, the
    frames that may be read, which are by default the whole episode.
    """

    def __init__(
        self, dataset: Dataset, episode: int, first: int, last: int, bounds: range | None = None
    ) -> None:
        self.dataset = dataset
        self.episode = episode
        self.first = first
        self.last = last
        self.bounds = bounds or range(dataset.lengths[episode])
        self._decoded: dict[str, np.ndarray] = {}

    def pictures(self, camera: str) -> np.ndarray:
        """Return a camera's pictures, RGB uint8 [last - first + 1, height, width, 3]."""
        if camera not in self._decoded:
            self._decoded[camera] = self._decode(camera)
        return self._decoded[camera]

    def _decode(self, camera: str) -> np.ndarray:
        pictures = decoding.frame_buffer(self.last - self.first + 1, *self.dataset.picture_size(camera))
        # Only pictures[start:stop] lie within the bounds. Beyond them, the first or last picture repeats.
        start = max(self.first, self.bounds.start) - self.first
        stop = min(self.last + 1, self.bounds.stop) - self.first
        self.dataset.decode(camera, self.episode, self.first + start, pictures[start:stop])
        pictures[:start] = pictures[start]
        pictures[stop:] = pictures[stop - 1]
        return pictures


@dataclass(frozen=True)
class Window:
    """A window is one training sample: the pictures, states and actions around one frame of an episode.

    Numbers are in the embodiment's own units, and are not normalised. Pictures are decoded when they are
    first asked for.
    """

    span: Span  # the pictures that this window shares with its neighbours
    frame: int  # the present frame, counted from the episode's start
    shape: WindowShape  # which frames and how many actions the window holds
    tells_subtask: bool = False  # whether `task` is the subtask's text, at a frame that has one

    @property
    def dataset(self) -> Dataset:
        """The data set that the window comes from."""
        return self.span.dataset

    @property
    def episode(self) -> int:
        """The index of the window's episode in its data set."""
        return self.span.episode

    @property
    def task(self) -> str:
        """The instruction at the present frame, with " | " between its wordings if it has several."""
        subtask = self.subtask if self.tells_subtask else None
        return subtask.text if subtask else self.dataset.task_at(self.episode, self.frame)

    @property
    def subtask(self) -> Subtask | None:
        """The subtask that holds at the present frame, if one does."""
        return self.dataset.subtask_at(self.episode, self.frame)

    @property
    def real_steps(self) -> range:
        """The steps that are no padding, where 0 is the present frame."""
        return range(self.span.bounds.start - self.frame, self.span.bounds.stop - self.frame)

    @cached_property
    def states(self) -> np.ndarray:
        """The states up to the present one, which is the last: float32 [past + 1, state_dim]."""
        return self.rows(STATE, -self.shape.past, 1)

    @cached_property
    def actions(self) -> np.ndarray:
        """The actions from the present one on, float32 [actions, action_dim]."""
        return self.rows(ACTION, 0, self.shape.actions)

    def pictures(self, camera: str) -> np.ndarray:
        """Return a camera's pictures, RGB uint8 [past + 1 + future, height, width, 3].

        The present one is at index `past`. Neighbouring windows share the memory, so do not write to it.
        """
        now = self.frame - self.span.first
        return self.span.pictures(camera)[now - self.shape.past : now + self.shape.future + 1]

    def until_now(self) -> "Window":
        """Return this window without its future pictures, which are then never decoded."""
        span = Span(self.dataset, self.episode, self.frame - self.shape.past, self.frame, self.span.bounds)
        return replace(self, span=span, shape=replace(self.shape, future=0))

    def rows(self, key: str, start: int, stop: int) -> np.ndarray:
        """Return `stop - start` rows of `dataset.rows[key]`, where 0 is the present frame.

        They may lie beyond the window's shape. Beyond `real_steps`, the first or last row repeats.
        """
        last = self.span.bounds[-1]
        frames = np.arange(self.frame + start, self.frame + stop)
        frames = np.minimum(np.maximum(frames, self.span.bounds.start), last)
        first = int(frames.min(initial=last))
        rows = self.dataset.episode_rows(key, self.episode, first, int(frames.max(initial=first)) + 1)
        return rows[frames - first]


class Windows:
    """This collection numbers the windows in some stretches of a data set, in order from 0.

    `stretches` is an integer array of [stretches, 3], whose rows hold an episode, a first frame and an end
    that is not included. A stretch has a window at each frame that `shape.reach` more of its frames follow.
    Nothing is stored for each window, so a large data set costs little memory.

    With `bounded`, a window reads nothing outside its stretch, as if that were an episode of its own.
    `subtask_share` is the share of the windows whose `task` is their subtask, and not the whole task.
    """

    def __init__(
        self,
        dataset: Dataset,
        stretches: np.ndarray,
        shape: WindowShape,
        bounded: bool = False,
        subtask_share: float = 0,
    ) -> None:
        dataset.check_rows()  # until then, the episodes' lengths are only what the metadata claims
        self.dataset = dataset
        self.shape = shape
        self.subtask_share = subtask_share
        self._stretches = stretches
        self._bounded = bounded
        self._episodes, self._first_frames, end_frames = stretches.T
        counts = np.maximum(end_frames - self._first_frames - shape.reach, 0)
        # Each stretch holds the windows from its first number up to its end number.
        self._end_numbers = np.cumsum(counts)
        self._first_numbers = self._end_numbers - counts

    def __len__(self) -> int:
        return int(self._end_numbers[-1]) if len(self._end_numbers) else 0

    @property
    def episodes(self) -> np.ndarray:
        """The numbers of the episodes that the stretches lie in, in order."""
        return np.unique(self._episodes)

    @property
    def lengths(self) -> np.ndarray:
        """The number of frames in each stretch, [stretches]."""
        return self._stretches[:, 2] - self._first_frames

    @property
    def texts(self) -> list[str]:
        """Every instruction that a window can give, or that acting in the data set's tasks can need."""
        texts = list(self.dataset.tasks.values())
        if self.subtask_share:
            kept = self.dataset.kept.tolist()
            texts += [own.text for episode in kept for own in self.dataset.subtasks(episode)]
        return list(dict.fromkeys(texts))

    def take(self, numbers: Sequence[int], draws: Sequence[float] | None = None) -> list[Window]:
        """Return the windows with these numbers. A run of consecutive frames shares one span.

        A window tells its subtask if its draw, from 0 to 1, is below `subtask_share`. By default, a window's
        number decides that.
        """
        if draws is None:
            draws = [number * _GOLDEN_RATIO % 1 for number in numbers]
        stretches = np.searchsorted(self._end_numbers, numbers, side="right")
        offsets = np.asarray(numbers) - self._first_numbers[stretches]
        frames = (offsets + self._first_frames[stretches]).tolist()
        episodes = self._episodes[stretches].tolist()
        windows = []
        groups = stretches.tolist() if self._bounded else episodes
        for start, stop in _consecutive_runs(groups, frames):
            first = frames[start] - self.shape.past
            last = frames[stop - 1] + self.shape.future
            bounds = range(*self._stretches[stretches[start], 1:]) if self._bounded else None
            span = Span(self.dataset, episodes[start], first, last, bounds)
            windows += [
                Window(span, frames[index], self.shape, draws[index] < self.subtask_share)
                for index in range(start, stop)
            ]
        return windows

    def without(self, episodes: Sequence[int]) -> "Windows":
        """Return the windows of all other episodes, numbered anew."""
        kept = ~np.isin(self._episodes, episodes)
        return Windows(self.dataset, self._stretches[kept], self.shape, self._bounded, self.subtask_share)

    def spread(self, count: int) -> list[Window]:
        """Return up to `count` windows that are evenly spaced over all of them."""
        numbers = np.linspace(0, len(self) - 1, min(count, len(self)))
        return self.take(numbers.astype(int).tolist())


def _consecutive_runs(groups: Sequence[int], frames: Sequence[int]) -> list[tuple[int, int]]:
    """Return the start and stop index of each run of frames that follow one another in one group."""
    starts = [
        index
        for index in range(len(frames))
        if index == 0 or groups[index] != groups[index - 1] or frames[index] != frames[index - 1] + 1
    ]
    return list(pairwise([*starts, len(frames)]))
