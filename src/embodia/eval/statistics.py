"""Intervals and paired tests. Episodes on one seed are alike, so a seed is the unit, not an episode."""

from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

_Z = NormalDist().inv_cdf(0.975)


def wilson(successes: float, episodes: float) -> tuple[float, float]:
    middle = (successes + _Z**2 / 2) / (episodes + _Z**2)
    half = _Z * (successes * (episodes - successes) / episodes + _Z**2 / 4) ** 0.5 / (episodes + _Z**2)
    return (middle - half if successes else 0.0), (middle + half if successes < episodes else 1.0)


def pooled_interval(successes: Sequence[int], episodes: Sequence[int]) -> tuple[float, float]:
    """From each seed's counts: Wilson's, for as many independent episodes as would vary as much."""
    won, played = np.array(successes), np.array(episodes)
    rate, worth = won.sum() / played.sum(), float(len(played))
    if len(played) > 1 and 0 < rate < 1:
        variance = np.var(won - rate * played, ddof=1) * len(played) / played.sum() ** 2
        worth = float(np.clip(rate * (1 - rate) / max(variance, 1e-12), len(played), played.sum()))
    return wilson(float(rate * worth), worth)


def paired_p(differences: Sequence[int]) -> float:
    """How often the sum would be as far from 0 if each seed's difference could as well have either sign.

    It is exact and two-sided. With one episode on each seed it is McNemar's test.
    """
    chances = np.ones(1)  # of each total of the differences that come out positive
    for size in filter(None, map(abs, differences)):
        chances = (np.pad(chances, (0, size)) + np.pad(chances, (size, 0))) / 2
    sums = 2 * np.arange(len(chances)) - (len(chances) - 1)
    return min(float(chances[np.abs(sums) >= abs(sum(differences))].sum()), 1.0)
