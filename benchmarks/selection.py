"""`eval --select` against equal shares, on 20 made-up checkpoints whose true rates run from 50% to 70%.

A ratio is how far equal shares' pick falls short of 70%, over how far that of --select does.
"""

import json
from dataclasses import dataclass

import numpy as np

from embodia.eval import selection, statistics

RATES = np.linspace(0.5, 0.7, 20)


@dataclass
class Trials:
    equal: np.ndarray  # the true rate of each trial's pick
    selected: np.ndarray
    episodes: int  # the most that a selection took, with the winner's fresh ones
    covered: float  # how often the winner's interval holds its true rate
    top_scorer_covered: float


def simulate(trials, episodes, shared, block=5):
    """`shared` is the chance that an episode's luck is its seed's, the same for every checkpoint."""
    rng, equal, selected, most, covered, top_covered = np.random.default_rng(0), [], [], 0, [], []
    size = selection.seeds_per_turn(episodes, block)
    for _ in range(trials):
        rates, shape = rng.permutation(RATES), (len(RATES), 10 * episodes)
        won = np.where(rng.random(shape) < shared, rng.random(shape[1]), rng.random(shape)) < rates[:, None]
        taken = []

        def play(turns, won=won, taken=taken):
            taken += turns
            return [won[checkpoint, n * size : (n + 1) * size] for checkpoint, n in turns]

        winner = selection.rank_checkpoints(len(rates), episodes, size, play)[0]
        top = won[:, :episodes].sum(axis=1).argmax()
        for pick, seeds, picks, hits in (
            (winner, slice(-episodes, None), selected, covered),
            (top, slice(episodes), equal, top_covered),
        ):
            low, high = statistics.pooled_interval(won[pick, seeds].astype(int), [1] * episodes)
            picks.append(rates[pick])
            hits.append(low <= rates[pick] <= high)
        most = max(most, len(taken) * size + episodes)
    return Trials(np.array(equal), np.array(selected), most, np.mean(covered), np.mean(top_covered))


def main():
    ratios = {}
    print(f"{'case':<13}{'method':<14}{'episodes':>9}{'true rate':>11}{'is the best':>13}{'covered':>9}")
    for case, shared in {"independent": 0, "shared": 0.5}.items():
        found = simulate(2000, 50, shared)
        for method, episodes, picks, covered in (
            ("equal shares", 50 * len(RATES), found.equal, found.top_scorer_covered),
            ("--select", found.episodes, found.selected, found.covered),
        ):
            best = np.mean(picks == RATES[-1])
            print(f"{case:<13}{method:<14}{episodes:>9}{picks.mean():>11.1%}{best:>13.1%}{covered:>9.1%}")
        ratios[case] = round((RATES[-1] - found.equal.mean()) / (RATES[-1] - found.selected.mean()), 2)
    print(json.dumps({"ratios": ratios}))


if __name__ == "__main__":
    main()
