"""Finds the best of many checkpoints on few episodes, by giving each round to those that could be it."""

from collections.abc import Callable, Sequence

import numpy as np

_BUDGET = 0.45  # of what equal shares would cost; with the winner's fresh seeds, half for 20 checkpoints
_FEWEST_SEEDS = 5  # in a turn, if the budget allows
_TURNS_PER_ROUND = 4  # fixed, so that the number of workers changes nothing
_OPTIMISM = 1.5  # standard errors
_SPREAD = 0.08  # of checkpoints' true rates, as believed before any episode
_SEED_SHARE = 0.25  # of an outcome's variance, which is put down to how hard its seed is

Turn = tuple[int, int]  # a checkpoint, and which stretch of the seeds it plays
Play = Callable[[Sequence[Turn]], Sequence[Sequence[bool]]]  # to each turn's outcomes


def seeds_per_turn(episodes: int, block_size: int) -> int:
    return min(block_size * -(-min(_FEWEST_SEEDS, max(episodes // 4, 1)) // block_size), episodes)


def turns(checkpoints: int, episodes: int, seeds: int) -> int:
    """How many a race takes. Each checkpoint gets at least one."""
    return max(int(_BUDGET * checkpoints * episodes / seeds), checkpoints) if checkpoints > 1 else 1


def race(checkpoints: int, episodes: int, seeds: int, play: Play) -> list[int]:
    """The checkpoints, winner first.

    All play the same stretches of `seeds` seeds in the same order, but a clear loser gets no further.
    """
    budget = turns(checkpoints, episodes, seeds)
    width = min(_TURNS_PER_ROUND, max(checkpoints // 2, 2))
    outcomes: dict[Turn, Sequence[bool]] = {}
    played, chosen = [0] * checkpoints, list(range(checkpoints))
    while chosen:
        now = [(checkpoint, played[checkpoint]) for checkpoint in chosen]
        outcomes.update(zip(now, play(now), strict=True))
        for checkpoint in chosen:
            played[checkpoint] += 1
        rates, errors = _estimate(checkpoints, outcomes)
        chosen = _descending(rates + _OPTIMISM * errors)[: min(width, budget - len(outcomes))]
    return _descending(rates)


def _descending(values: np.ndarray) -> list[int]:
    """Of equals, the later checkpoint goes first. Rounding keeps the last bits from deciding."""
    return sorted(range(len(values)), key=lambda i: (round(values[i], 9), i), reverse=True)


def _estimate(checkpoints: int, outcomes: dict[Turn, Sequence[bool]]) -> tuple[np.ndarray, np.ndarray]:
    """Each checkpoint's lead over the average, with its standard error, allowing for hard and easy seeds.

    A turn's rate is taken as the average, plus the checkpoint's lead, plus the stretch's ease, plus noise.
    """
    stretches: dict[int, dict[int, Sequence[bool]]] = {}
    for (checkpoint, stretch), found in outcomes.items():
        if len(found):
            stretches.setdefault(stretch, {})[checkpoint] = found
    precision, evidence = np.diag([_SPREAD**-2] * checkpoints + [1e-6]), np.zeros(checkpoints + 1)
    for results in stretches.values():
        variances = np.array([0.25 / len(found) for found in results.values()])
        noise = np.diag((1 - _SEED_SHARE) * variances) + _SEED_SHARE * variances.mean()
        design = np.eye(checkpoints + 1)[list(results)]
        design[:, -1] = 1
        weighted = np.linalg.solve(noise, design).T
        precision += weighted @ design
        evidence += weighted @ [np.mean(found) for found in results.values()]
    covariance = np.linalg.inv(precision)
    return (covariance @ evidence)[:-1], np.sqrt(np.diag(covariance))[:-1]
