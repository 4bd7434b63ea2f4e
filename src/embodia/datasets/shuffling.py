"""This module draws the order in which an epoch visits a data set's spans."""

from collections.abc import Iterator, Sequence

import numpy as np

from embodia.platform.storage import mapped

_INDEX = np.dtype("<u4")
_SHIFT = np.dtype("<i8")


def epoch_order(seed: Sequence[int], spans: int, windows: int) -> tuple[np.ndarray, int]:
    """Return an order of the spans, and a shift that gives windows other neighbours in every epoch.

    The ranks of a node share one copy of the order.
    """

    def draw() -> Iterator[np.ndarray]:
        rng = np.random.default_rng(seed)
        order = np.arange(spans, dtype=_INDEX)
        rng.shuffle(order)
        yield order
        # The shift is stored after the order, as only the generator that has shuffled can draw it.
        yield np.array([rng.integers(windows)], _SHIFT).view(_INDEX)

    length = spans + _SHIFT.itemsize // _INDEX.itemsize
    values = mapped.shared_array(lambda: (list(seed), windows, np.__version__), _INDEX, length, draw)
    return values[:spans], int(values[spans:].view(_SHIFT)[0])
