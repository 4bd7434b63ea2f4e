"""This module shows a data set as a sequence of episodes, for `embodia.open_dataset`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from embodia.datasets.dataset import Dataset
from embodia.datasets.episode import ACTION, STATE
from embodia.datasets.subtasks import Subtasks
from embodia.datasets.windows import Span
from embodia.embodiment import Observation
from embodia.errors import unknown_name
from embodia.wording import counted

_FRAMES_DECODED_AT_ONCE = 32


@dataclass(frozen=True)
class EpisodeView:
    """A view gives one episode's numbers, and decodes its pictures when they are asked for."""

    dataset: Dataset  # the data set that holds the episode
    index: int  # the episode's number

    def __len__(self) -> int:
        return int(self.dataset.lengths[self.index])

    @property
    def task(self) -> str:
        """The instruction at the first frame."""
        return self.dataset.task_at(self.index)

    @property
    def subtasks(self) -> Subtasks:
        """The steps of the task, each with its first frame as `start`, its `text`, and `by` whom it is."""
        return self.dataset.subtasks(self.index)

    @property
    def success(self) -> bool | None:
        """Whether the episode succeeded, or None if its recording does not say."""
        episodes = self.dataset.episodes
        return episodes["success"][self.index].as_py() if "success" in episodes.column_names else None

    @property
    def actions(self) -> np.ndarray:
        """The actions, float32 [frames, action_dim], in the units that the embodiment gives."""
        return self._rows(ACTION)

    @property
    def states(self) -> np.ndarray:
        """The states, float32 [frames, state_dim]."""
        return self._rows(STATE)

    def pictures(self, camera: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Decode a camera's frames, counted as in a slice, to RGB uint8 [frames, height, width, 3]."""
        names = [known.name for known in self.dataset.embodiment.cameras]
        if camera not in names:
            raise unknown_name("camera", camera, names)
        frames = range(len(self))[start:stop]
        if not frames:
            return np.zeros((0, *self.dataset.picture_size(camera), 3), np.uint8)
        return Span(self.dataset, self.index, frames[0], frames[-1]).pictures(camera)

    def observation(self, frame: int) -> Observation:
        """Return what the robot sensed at one frame, in the form that a policy's `act` takes."""
        frame = range(len(self))[frame]  # a negative frame counts from the end, as in a list
        cameras = self.dataset.embodiment.cameras
        pictures = {camera.name: self.pictures(camera.name, frame, frame + 1)[0] for camera in cameras}
        return Observation(pictures, self.states[frame])

    def _rows(self, key: str) -> np.ndarray:
        return self.dataset.episode_rows(key, self.index).copy()

    def __repr__(self) -> str:
        return f"<episode {self.index} of {self.dataset.name}: {len(self)} frames, {self.task!r}>"


class EpisodeDataset(Dataset):
    """This data set is indexed by an episode's number. Counting and iterating skip dropped episodes.

    Each episode is an `EpisodeView`.

    Attributes:
        embodiment: What the pictures, states and actions mean.
        kept: The numbers of the episodes that are not dropped, in order.
    """

    def __len__(self) -> int:
        return len(self.kept)

    def __getitem__(self, episode: int) -> EpisodeView:
        number = int(self.kept[episode]) if episode < 0 else range(len(self.lengths))[episode]
        if self.edits.of(number).dropped:
            raise IndexError(f"Episode {number} of {self.name} is dropped. `kept` lists the others.")
        return EpisodeView(self, number)

    def __iter__(self) -> Iterator[EpisodeView]:
        return (self[episode] for episode in self.kept.tolist())

    def __repr__(self) -> str:
        return f"<data set {self.root}: {counted('episode', len(self))} of {self.embodiment.robot}>"


def each_picture(dataset: Dataset, episode: int, camera: str) -> Iterator[np.ndarray]:
    """Yield a camera's pictures through a whole episode, decoding a few at a time."""
    length = int(dataset.lengths[episode])
    for start in range(0, length, _FRAMES_DECODED_AT_ONCE):
        last = min(start + _FRAMES_DECODED_AT_ONCE, length) - 1
        yield from Span(dataset, episode, start, last).pictures(camera)


def mean_action(dataset: Dataset, episodes: Sequence[int]) -> np.ndarray:
    """Return the mean of the actions in some episodes, float64 [action_dim]."""
    sums = [dataset.episode_rows(ACTION, episode).sum(axis=0, dtype=np.float64) for episode in episodes]
    return np.sum(sums, axis=0) / dataset.lengths[list(episodes)].sum()
