"""This module defines the records of where a policy came from.

Checkpoints, exports and evaluation results each hold a copy, so none of them needs the others.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal

from embodia.embodiment import Embodiment
from embodia.policies.base_model import BaseModelRef
from embodia.policies.profile import Profile
from embodia.schema import Schema


class DataRecord(Schema):
    """This record identifies a data set that a policy was trained on."""

    location: str
    fingerprint: str
    episodes: int
    frames: int
    sources: tuple[str, ...] = ()  # what `ingest` made it from
    # A data set that does not describe itself has a card, which is part of its fingerprint.
    card: dict[str, Any] | None = None
    edits: str | None = None  # the digest of the edits, of which the run's folder has a copy
    # Version 0.1.0 recorded none of the following.
    held_out: tuple[int, ...] | None = None  # the numbers of the episodes that were kept from training
    # This is the base64 of a CRC-32 for each recorded episode.
    checksums: str | None = None
    embodiment: Embodiment | None = None
    profile: Profile | None = None  # of the episodes that were trained on

    def summary(self) -> dict[str, Any]:
        """Return the fields that people read, as JSON values."""
        return self.model_dump(mode="json", exclude={"card", "checksums", "embodiment", "profile"})


class Training(Schema):
    """This record describes the training run that wrote a checkpoint."""

    run: str
    recipe_name: str
    recipe: dict[str, Any]  # every key, after overrides
    code: tuple[str, ...]  # Embodia's versions, oldest first; a run may be resumed after an upgrade
    data: tuple[DataRecord, ...]
    parent: PolicyRecord | None = None  # the checkpoint that the run started from
    # Only reinforcement learning has these, which tell the suite that it played.
    suite_name: str | None = None
    suite: dict[str, Any] | None = None  # every key, after overrides


class PolicyRecord(Schema):
    """This record identifies a policy, and links to what it was made from."""

    kind: Literal["checkpoint", "model", "server", "replay"]
    location: str
    identity: str
    step: int | None = None
    base: BaseModelRef | None = None  # a model is its own base
    training: Training | None = None
    exported_from: PolicyRecord | None = None
    serves: str | None = None  # the identity of a server's policy, if the server gives one

    def ancestry(self) -> Iterator[PolicyRecord]:
        """Yield this record, and then those of the policies that it was made from, newest first."""
        yield self
        if self.exported_from:
            yield from self.exported_from.ancestry()
        elif self.training and self.training.parent:
            yield from self.training.parent.ancestry()

    def trainings(self) -> list[Training]:
        """Return the training of this policy and those of all that it was made from, newest first."""
        return [ancestor.training for ancestor in self.ancestry() if ancestor.training]


Training.model_rebuild()
