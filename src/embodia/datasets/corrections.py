"""This module finds a data set's corrections, in which a person took a robot over from a policy.

`embodia drive` and `lerobot-rollout` both record the policy's frames too, and mark the person's in a column.
"""

import numpy as np

from embodia.datasets import rows
from embodia.datasets.dataset import Dataset
from embodia.datasets.edits import Ranges
from embodia.datasets.episode import EXTRA

INTERVENTION = "intervention"  # that column, which is true for the person's frames


def column_of(dataset: Dataset) -> str | None:
    """Return the name of the column that marks corrections, if there is one. `ingest` gives it a prefix."""
    return next((key for key in (INTERVENTION, EXTRA + INTERVENTION) if key in dataset.features), None)


def driven_by_person(dataset: Dataset) -> list[Ranges]:
    """Return the stretches of each episode that no policy drove, counted from the start of its trim.

    They are its corrections, or the whole episode if it is a demonstration.
    """
    key = column_of(dataset)
    if key is None:
        return [[(0, length)] for length in dataset.lengths.tolist()]
    dataset.check_rows()
    # A demonstration that was ingested together with corrections has NaN there, which is not 0 either.
    by_person = (rows.read_column(dataset.data_files(), key) != 0).any(axis=1)
    return [
        _true_ranges(by_person[first : first + length])
        for first, length in zip(dataset.first_rows, dataset.lengths, strict=True)
    ]


def _true_ranges(mask: np.ndarray) -> Ranges:
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))
