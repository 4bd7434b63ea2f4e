"""This module deals a round's decisions out to the ranks, and draws the minibatches of an update.

The decisions are laid in a line, episode after episode, and the line is cut into `batch` even stretches. A
minibatch takes one decision from each stretch, and a rank has the stretches of its part of the batch. So:

- All ranks have equal work, however the episodes differ in length.
- A rank needs only one piece of the line, and fetches no other block's pictures.
- A minibatch is the same for any number of ranks.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, count, islice
from typing import Any

import numpy as np

from embodia.training.source import SampleSource

_MINIBATCH_STREAM = 3  # part of each stretch's seed


def stretches(decisions: int, batch: int, places: range) -> list[range]:
    """Return the decisions that may fill each of some places in a batch. Few decisions fill several."""
    edges = [(decisions * place // batch, decisions * (place + 1) // batch) for place in places]
    return [range(start, max(stop, start + 1)) for start, stop in edges]


def step_count(decisions: int, batch: int, epochs: int) -> int:
    """Return the number of minibatches in an update that makes about `epochs` passes."""
    return max(round(epochs * decisions / batch), 1)


def draw(
    decisions: int, batch: int, places: range, epochs: int, seed: Sequence[int]
) -> Iterator[tuple[int, ...]]:
    """Yield the decisions at `places` for each minibatch of an update."""
    streams = [
        _shuffled_for_ever(stretch, np.random.default_rng([*seed, _MINIBATCH_STREAM, place]))
        for place, stretch in zip(places, stretches(decisions, batch, places), strict=True)
    ]
    return islice(zip(*streams, strict=True), step_count(decisions, batch, epochs))


def _shuffled_for_ever(stretch: range, rng: np.random.Generator) -> Iterator[int]:
    return chain.from_iterable(rng.permutation(stretch).tolist() for _ in count())


class Minibatches(SampleSource):
    """This source hands the trainer one minibatch for each step, and remembers how far the run has got.

    A resumed run begins a new round, as the episodes of the one that it was in are not stored.
    """

    def __init__(self) -> None:
        self.next: list[Any] = []  # this rank's samples for the coming step
        self.rounds = 0
        self.episodes = 0
        self.successes = 0
        self.seconds = 0.0

    def batches(self, start_step: int) -> Iterator[list[Any]]:
        while True:
            yield self.next

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("rounds", "episodes", "successes", "seconds")}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in self.state_dict():
            setattr(self, name, state[name])
