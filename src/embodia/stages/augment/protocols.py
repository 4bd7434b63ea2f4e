"""This module defines what the augment stage asks of a mode, and what `background` asks of its masks.

Both are described in the launching process, sent to the workers, and loaded once in each.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from embodia.datasets.dataset import Dataset
from embodia.datasets.episode_view import EpisodeView
from embodia.schema import Schema

# Footage holds an array for each of an episode's frames, by camera. A camera that it lacks stays unchanged.
type Footage = Mapping[str, Iterable[np.ndarray]]
# A painter is given an episode and a seed for each copy, and yields each copy's pictures: RGB uint8
# [height, width, 3], at the data set's size. A copy is read to its end before the next is asked for.
type Painter = Callable[[EpisodeView, Sequence[int]], Iterator[Footage]]
# A masker gives an episode's masks: bool [height, width], which is true on the robot and the objects.
type Masker = Callable[[EpisodeView], Footage]


class Method[Tool]:
    """A method describes how pictures or masks are made. It holds no model, so that it can be pickled.

    Building one raises `InputError` for whatever can be refused before any work. Its tool raises `BadEpisode`
    to set one episode aside, which it may also do while its footage is read.
    """

    model: str | None = None  # the name of its model. With one, a worker is started for each GPU

    def inputs(self) -> dict[str, Any]:
        """Return the JSON values that decide what it makes. The output folder is bound to them."""
        return {}

    def episode_inputs(self, episode: int) -> str:
        """Return a hash of what decides one episode alone. If that changes, a repeat redoes the episode."""
        return ""

    def notes(self) -> list[str]:
        """Return sentences for the user, such as which cameras stay unchanged."""
        return []

    def load(self) -> Tool:
        """Load the model or start the simulator. Each worker calls this once."""
        raise NotImplementedError


class ModeSettings(Schema):
    """These settings are the keys of --set for one mode."""

    def method(self, dataset: Dataset, model: str | None) -> Method[Painter]:
        """Return the method that makes this data set's new pictures. `model` is the user's --model."""
        raise NotImplementedError
