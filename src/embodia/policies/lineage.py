"""Where a policy came from. Checkpoints, exports and results each hold a copy, so none needs the others."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal

from embodia.policies.base_model import BaseModelRef
from embodia.schema import Schema


class DataRecord(Schema):
    location: str
    fingerprint: str
    episodes: int
    frames: int
    sources: tuple[str, ...] = ()  # what `ingest` made it from
    card: dict[str, Any] | None = None  # of one that does not describe itself; it is part of the fingerprint


class Training(Schema):
    run: str
    recipe_name: str
    recipe: dict[str, Any]  # every key, after overrides
    code: tuple[str, ...]  # oldest first; a run may be resumed after an upgrade
    data: tuple[DataRecord, ...]
    parent: PolicyRecord | None = None  # the checkpoint that it started from


class PolicyRecord(Schema):
    kind: Literal["checkpoint", "model", "server", "replay"]
    location: str
    identity: str
    step: int | None = None
    base: BaseModelRef | None = None  # a model is its own
    training: Training | None = None
    exported_from: PolicyRecord | None = None
    serves: str | None = None  # the identity of a server's policy, if it gives one

    def ancestry(self) -> Iterator[PolicyRecord]:
        """This one, and then all that it was made from."""
        yield self
        if earlier := self.exported_from or (self.training and self.training.parent):
            yield from earlier.ancestry()


Training.model_rebuild()
