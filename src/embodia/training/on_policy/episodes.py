"""This module chooses the episodes of a round, and cuts them into blocks for the workers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from embodia.arithmetic import ceil_div

# These lie far above the seeds of `record` and of `eval`, and RoboTwin has no scenes beyond them.
TRAINING_SEEDS = range(100_000_000, 400_000_000)

_SCENE_STREAM = 2  # part of each round's seed; the data mix has 1
_NOISE_SEEDS = 2**31

type Cell = tuple[str, str]  # a task and a variation


class Episode(NamedTuple):
    """An episode is still to be played."""

    scene_seed: int
    noise_seed: int  # of the policy
    group: int  # the episodes of a round that play one scene share it


def of_round(
    seed: int, number: int, groups: int, group_size: int, cells: Sequence[Cell], reserved: Sequence[range]
) -> dict[Cell, list[Episode]]:
    """Draw the episodes of round `number`, which counts from 1. They depend on the arguments alone.

    The groups go to the cells in turn, from round to round, so that even small rounds come to every cell.
    """
    rng = np.random.default_rng([seed, _SCENE_STREAM, number])
    noise_seeds = rng.choice(_NOISE_SEEDS, (groups, group_size), replace=False).tolist()
    by_cell: dict[Cell, list[Episode]] = {}
    for group in range(groups):
        cell = cells[((number - 1) * groups + group) % len(cells)]
        scene_seed = _draw_scene(rng, reserved)
        by_cell.setdefault(cell, []).extend(Episode(scene_seed, noise, group) for noise in noise_seeds[group])
    return by_cell


def _draw_scene(rng: np.random.Generator, reserved: Sequence[range]) -> int:
    while True:
        seed = int(rng.integers(TRAINING_SEEDS.start, TRAINING_SEEDS.stop))
        if not any(seed in seeds for seeds in reserved):
            return seed


def in_blocks(episodes: Sequence[Episode], most: int, workers: int) -> list[Sequence[Episode]]:
    """Cut episodes into even blocks of at most `most`, so that each of `workers` gets one if possible."""
    count = max(ceil_div(len(episodes), most), min(workers, len(episodes)))
    return [
        episodes[len(episodes) * index // count : len(episodes) * (index + 1) // count]
        for index in range(count)
    ]
