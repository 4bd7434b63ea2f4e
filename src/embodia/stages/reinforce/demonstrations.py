"""This module finds the demonstrations to which a recipe anchors a policy: those that it was trained on."""

from pathlib import Path

from embodia.datasets.card import Card
from embodia.datasets.dataset import Dataset
from embodia.errors import InputError
from embodia.lineage import links
from embodia.platform.storage.files import location
from embodia.policies.lineage import DataRecord, PolicyRecord

_OTHER_ANCHOR = "give --set objective.anchor=policy"


def of_policy(name: str, policy: PolicyRecord | None) -> list[Dataset]:
    """Open the data sets of the policy's latest training that had any."""
    trainings = policy.trainings() if policy else []
    records = next((training.data for training in trainings if training.data), ())
    if not records:
        raise InputError(f"{name} does not say which demonstrations it was trained on, so {_OTHER_ANCHOR}.")
    return [_open(record, near=location(name)) for record in records]


def _open(record: DataRecord, near: Path) -> Dataset:
    found = links.to_dataset(record, near).get("found")
    if found is None:
        raise InputError(
            f"{record.location} holds the demonstrations of the starting policy, and is gone or has changed. "
            f"Restore it, or {_OTHER_ANCHOR}."
        )
    return Dataset(found, Card.model_validate(record.card) if record.card else None)
