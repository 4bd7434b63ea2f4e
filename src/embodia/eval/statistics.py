"""This module holds confidence intervals and a paired test, for success rates and for mean errors.

Episodes on one seed are alike, so the independent unit is a seed, and not an episode.
"""

from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

_Z = NormalDist().inv_cdf(0.975)
_SMALLEST_VARIANCE = 1e-12


def wilson(successes: float, episodes: float) -> tuple[float, float]:
    """Return Wilson's 95% interval for the success rate of independent episodes."""
    middle = (successes + _Z**2 / 2) / (episodes + _Z**2)
    half_width = _Z * (successes * (episodes - successes) / episodes + _Z**2 / 4) ** 0.5 / (episodes + _Z**2)
    low = middle - half_width if successes else 0.0
    high = middle + half_width if successes < episodes else 1.0
    return low, high


def pooled_interval(successes: Sequence[int], episodes: Sequence[int]) -> tuple[float, float]:
    """Return a 95% interval for the overall success rate, from each seed's counts.

    It is Wilson's interval at the effective sample size, which is the number of independent episodes whose
    rate would vary as much. That lies between the number of seeds and the number of episodes.
    """
    successes_by_seed = np.array(successes)
    episodes_by_seed = np.array(episodes)
    seeds = len(episodes_by_seed)
    total = episodes_by_seed.sum()
    rate = successes_by_seed.sum() / total
    effective_size = float(seeds)
    if seeds > 1 and 0 < rate < 1:
        residuals = successes_by_seed - rate * episodes_by_seed
        variance = np.var(residuals, ddof=1) * seeds / total**2
        effective_size = float(np.clip(rate * (1 - rate) / max(variance, _SMALLEST_VARIANCE), seeds, total))
    return wilson(float(rate * effective_size), effective_size)


def mean_interval(values: np.ndarray, level: float) -> tuple[float, float] | None:
    """Return Student's interval for the mean, which misses it with probability `level`, or None."""
    from scipy import stats

    if len(values) < 2:
        return None
    half_width = stats.t.ppf(1 - level / 2, len(values) - 1) * stats.sem(values)
    return float(values.mean() - half_width), float(values.mean() + half_width)


def paired_p(differences: Sequence[int]) -> float:
    """Return the p-value of a sign-flip test on each seed's difference in successes between two policies.

    That is how often the sum would be as far from 0 if each difference could as well have either sign. The
    test is exact and two-sided. With one episode on each seed it is McNemar's.
    """
    probabilities = np.ones(1)  # of each total of the differences that come out positive
    for difference in differences:
        size = abs(difference)
        if size:
            probabilities = (np.pad(probabilities, (0, size)) + np.pad(probabilities, (size, 0))) / 2
    largest_sum = len(probabilities) - 1
    sums = 2 * np.arange(len(probabilities)) - largest_sum
    as_extreme = np.abs(sums) >= abs(sum(differences))
    return min(float(probabilities[as_extreme].sum()), 1.0)
