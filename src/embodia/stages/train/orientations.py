"""This module keeps one robot's pictures from reaching a policy in two orientations."""

from collections.abc import Sequence
from itertools import combinations

from embodia.datasets import layout
from embodia.datasets.dataset import Dataset
from embodia.datasets.orientations import HOW_TO_STATE
from embodia.embodiment import Embodiment
from embodia.errors import InputError
from embodia.policies.lineage import PolicyRecord


def refuse_mixed(datasets: Sequence[Dataset], parent: PolicyRecord | None) -> None:
    """Refuse data sets that differ only in how their pictures lie, from each other or from the parent's."""
    embodiments = {
        str(dataset.root): dataset.embodiment
        for dataset in datasets
        # What version 0.1.0 generated states no orientation, and has that of its real episodes.
        if dataset.embodiment.orientations or not all(layout.generated(dataset.episodes))
    }
    for training in parent.trainings() if parent else ():
        for record in training.data:
            if record.embodiment and record.embodiment.orientations:
                embodiments[f"the starting model's data {record.location}"] = record.embodiment
    for (first_name, first), (second_name, second) in combinations(embodiments.items(), 2):
        if first == second or first.unoriented != second.unoriented:
            continue
        fix = "Ingest one into a new folder with the flip between them, as in --set pictures.flip=horizontal."
        if first.orientations.keys() != second.orientations.keys():
            fix = f"If a data set lies as the other does and only does not say so, {HOW_TO_STATE}."
        raise InputError(
            f"The pictures of {first_name} are {_in_words(first)}, and those of {second_name} are "
            f"{_in_words(second)}. A policy takes them in one orientation. {fix}"
        )


def _in_words(embodiment: Embodiment) -> str:
    """Describe the cameras' orientations, and name the cameras only if those differ."""
    words = {camera.name: camera.orientation or "of unstated orientation" for camera in embodiment.cameras}
    if len(set(words.values())) == 1:
        return next(iter(words.values()))
    return " and ".join(f"{orientation} ({name})" for name, orientation in words.items())
