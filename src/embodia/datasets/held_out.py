"""This module decides which episodes of a data set are held out from training.

An episode's side depends on its number and on the fraction alone. So it stays as episodes are added, dropped
or filtered, and a smaller fraction holds out mostly the same episodes as a larger one. An augmented or
replayed copy goes by the number of its original.
"""

from dataclasses import dataclass

import numpy as np

from embodia.datasets import copies, layout
from embodia.datasets.dataset import Dataset
from embodia.datasets.edits import episode_column
from embodia.datasets.origin import Origin

# Each episode has a threshold, and is held out if the fraction is above it. Steps of the golden ratio spread
# the thresholds evenly over any run of episodes, and never fall into step with tasks that take turns.
_GOLDEN_STEP = (5**0.5 - 1) / 2
# The first thresholds are chosen so that a very small data set also gets its share. Episode 0 always trains.
_FIRST_THRESHOLDS = (1.0, 0.33, 0.65, 0.15, 0.85, 0.45, 0.55, 0.22, 0.75, 0.03)


@dataclass(frozen=True)
class Split:
    """A split names the episodes of one data set that a run does not train on."""

    held_out: tuple[int, ...]
    scored: tuple[int, ...]  # those of them that are real, and that no earlier training of the model saw


def split_for(dataset: Dataset, fraction: float) -> Split:
    """Return the split of a run that starts afresh: `fraction` of the episodes, and those marked by hand.

    Only real episodes are drawn or scored, as a score on generated ones would say nothing about the robot.
    """
    real = real_episodes(dataset)
    numbers = numbers_for_split(dataset)
    is_drawn = np.isin(numbers, _drawn(int(numbers.max(initial=-1)) + 1, fraction))
    drawn = np.intersect1d(np.flatnonzero(is_drawn), real)
    held_out = np.union1d(drawn, dataset.edits.having("held_out")).astype(int)
    return Split(tuple(held_out.tolist()), tuple(np.intersect1d(held_out, real).tolist()))


def numbers_for_split(dataset: Dataset) -> np.ndarray:
    """Return the number by which each episode's side is drawn: its own, or its original's if it is a copy.

    A replay that names no original, as those of version 0.1.0, goes by the first episode in its scene.
    """
    numbers = np.arange(len(dataset.lengths))
    first_in_scene: dict[tuple[str, int], int] = {}
    records = copies.of_table(dataset.episodes)
    for episode, (copy_of, origin) in enumerate(zip(records, origins(dataset), strict=True)):
        if copy_of:
            numbers[episode] = copy_of.episode
        if origin:
            first = first_in_scene.setdefault((origin.task, origin.seed), numbers[episode])
            if origin.draw is not None and not copy_of:
                numbers[episode] = first
    return numbers


def origins(dataset: Dataset) -> list[Origin | None]:
    """Return each episode's simulated scene, or None for one that names none."""
    return [Origin.parse(str(episode_id)) for episode_id in episode_column(dataset.episodes, "episode_id")]


def real_episodes(dataset: Dataset) -> np.ndarray:
    """Return the numbers of the episodes that no world model generated."""
    return np.flatnonzero([origin is None for origin in layout.generated(dataset.episodes)])


def _drawn(count: int, fraction: float) -> np.ndarray:
    """Return the numbers of those among `count` episodes that `fraction` holds out."""
    drawn = np.flatnonzero(_thresholds(count) < fraction)
    if fraction * count <= 0.5 or count < 2:
        return drawn
    # The first is moved forward if need be, so that there is one as soon as the share rounds to one.
    latest_first = max(int(0.5 / fraction), 1)
    return np.append(drawn[:1].min(initial=latest_first), drawn[1:])


def _thresholds(count: int) -> np.ndarray:
    later = np.arange(1, count - len(_FIRST_THRESHOLDS) + 1)
    return np.concatenate([_FIRST_THRESHOLDS, -later * _GOLDEN_STEP % 1])[:count]
