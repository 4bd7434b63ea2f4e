"""This module finds the best of many checkpoints on few episodes, as a bandit with upper confidence bounds.

The seeds are cut into consecutive ranges of equal size. In a *turn*, one checkpoint runs its next range.
Each round gives a turn to the few checkpoints that could most plausibly be the best.
"""

from collections.abc import Callable, Sequence

import numpy as np

from embodia.arithmetic import ceil_div

_BUDGET = 0.45  # of what equal shares would cost; with the winner's fresh seeds, half for 20 checkpoints
_FEWEST_SEEDS = 5  # in a turn, unless that is more than a quarter of the suite's episodes
_TURNS_PER_ROUND = 4  # fixed, so that the number of workers changes nothing
_OPTIMISM = 1.5  # standard errors that are added to a checkpoint's estimate
_PRIOR_STD = 0.08  # of the checkpoints' true rates
_FLAT_PRIOR_PRECISION = 1e-6  # for their average, about which nothing is assumed
_OUTCOME_VARIANCE = 0.25  # of one episode's success, at its largest
_SEED_SHARE = 0.25  # of that variance, which is put down to how hard the seed is
_COMPARED_DECIMALS = 9

Turn = tuple[int, int]  # a checkpoint, and the index of the range of seeds that it runs
RunTurns = Callable[[Sequence[Turn]], Sequence[Sequence[bool]]]  # gives the successes of each turn's episodes


def seeds_per_turn(episodes: int, block_size: int) -> int:
    """Return how many seeds a turn has. They fill whole blocks of the simulator, up to `episodes`."""
    fewest = min(_FEWEST_SEEDS, max(episodes // 4, 1))
    return min(block_size * ceil_div(fewest, block_size), episodes)


def turn_budget(checkpoints: int, episodes: int, seeds: int) -> int:
    """Return how many turns of `seeds` seeds a selection takes. Each checkpoint gets at least one."""
    if checkpoints <= 1:
        return 1
    return max(int(_BUDGET * checkpoints * episodes / seeds), checkpoints)


def rank_checkpoints(checkpoints: int, episodes: int, seeds: int, run_turns: RunTurns) -> list[int]:
    """Run a selection, and return the indices of the checkpoints, the winner first.

    All run the same ranges of `seeds` seeds in the same order, but a clear loser gets no further.
    """
    budget = turn_budget(checkpoints, episodes, seeds)
    turns_per_round = min(_TURNS_PER_ROUND, max(checkpoints // 2, 2))
    outcomes: dict[Turn, Sequence[bool]] = {}
    turns_taken = [0] * checkpoints
    chosen = list(range(checkpoints))
    while chosen:
        this_round = [(checkpoint, turns_taken[checkpoint]) for checkpoint in chosen]
        outcomes.update(zip(this_round, run_turns(this_round), strict=True))
        for checkpoint in chosen:
            turns_taken[checkpoint] += 1
        leads, standard_errors = _estimate(checkpoints, outcomes)
        upper_bounds = leads + _OPTIMISM * standard_errors
        turns_left = budget - len(outcomes)
        chosen = _descending(upper_bounds)[: min(turns_per_round, turns_left)]
    return _descending(leads)


def _descending(values: np.ndarray) -> list[int]:
    """Order the checkpoints by value, and equals the later first. Rounding keeps the last bits out of it."""
    indices = range(len(values))
    return sorted(indices, key=lambda index: (round(values[index], _COMPARED_DECIMALS), index), reverse=True)


def _estimate(checkpoints: int, outcomes: dict[Turn, Sequence[bool]]) -> tuple[np.ndarray, np.ndarray]:
    """Return each checkpoint's lead over the average rate and its standard error, both [checkpoints].

    This is a Bayesian linear regression, which allows for hard and easy seeds. A turn's rate is taken as the
    average, plus the checkpoint's lead, plus the ease of its range of seeds, plus noise.
    """
    by_range: dict[int, dict[int, Sequence[bool]]] = {}
    for (checkpoint, seed_range), successes in outcomes.items():
        if len(successes):
            by_range.setdefault(seed_range, {})[checkpoint] = successes

    # The unknowns are the checkpoints' leads, followed by the average.
    precision = np.diag([_PRIOR_STD**-2] * checkpoints + [_FLAT_PRIOR_PRECISION])
    evidence = np.zeros(checkpoints + 1)
    for by_checkpoint in by_range.values():
        rates = [np.mean(successes) for successes in by_checkpoint.values()]
        variances = np.array([_OUTCOME_VARIANCE / len(successes) for successes in by_checkpoint.values()])
        # The range's ease is noise that all its turns share.
        noise_covariance = np.diag((1 - _SEED_SHARE) * variances) + _SEED_SHARE * variances.mean()
        design = np.eye(checkpoints + 1)[list(by_checkpoint)]
        design[:, -1] = 1
        weighted = np.linalg.solve(noise_covariance, design).T
        precision += weighted @ design
        evidence += weighted @ rates
    covariance = np.linalg.inv(precision)
    means = covariance @ evidence
    standard_errors = np.sqrt(np.diag(covariance))
    return means[:-1], standard_errors[:-1]
