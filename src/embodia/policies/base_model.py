"""The identity of the model that a policy started from, and where to find it again."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from embodia.errors import InputError
from embodia.platform.storage import hub
from embodia.platform.storage.files import existing, local_copy, location
from embodia.schema import Schema

_BYTES_HASHED = 1 << 16
_PLACES_HASHED = 16
_TENSORS = ("*.safetensors",)


def digest(about: Any) -> str:
    """A short name for JSON values, whatever the order of their keys."""
    return hashlib.sha256(json.dumps(about, sort_keys=True).encode()).hexdigest()[:16]


def fingerprint(folder: Path, patterns: Sequence[str]) -> str:
    """Tells models apart wherever they lie, from a few samples of each file: they can be 128 GB."""
    hashed = hashlib.sha256()
    for path in sorted(path for pattern in patterns for path in folder.glob(pattern) if path.is_file()):
        size = path.stat().st_size
        hashed.update(f"{path.relative_to(folder)} {size}".encode())
        with path.open("rb") as file:
            for start in range(0, size, max(size // _PLACES_HASHED, _BYTES_HASHED)):
                file.seek(start)
                hashed.update(file.read(_BYTES_HASHED))
    return hashed.hexdigest()[:16]


class FinetunedWeights(Schema):
    """The trained tensors of an earlier checkpoint, which lie over the base model's."""

    location: str
    fingerprint: str
    ALWAYS_STORED = ()

    @classmethod
    def at(cls, folder: Path) -> Self:
        return cls(location=str(folder), fingerprint=fingerprint(local_copy(folder), _TENSORS))

    def folder(self) -> Path:
        if folder := _unchanged(location(self.location), _TENSORS, self.fingerprint):
            return folder
        raise InputError(f"This policy started from {self.location}, which is gone or changed. Restore it.")


class BaseModelRef(Schema):
    location: str  # a folder, or a name on the Hugging Face hub
    revision: str | None = None  # the hub's commit
    files: tuple[str, ...]  # patterns of those that the policy reads
    fingerprint: str
    overlays: tuple[FinetunedWeights, ...] = ()  # oldest first
    ALWAYS_STORED = ("revision", "overlays")

    @classmethod
    def find(cls, model: str, files: Sequence[str]) -> Self:
        if hub.is_hub_name(model):
            folder = hub.download(model, None, files)
            where, revision = model, folder.name
        else:
            found = existing(model, "a model's folder or a checkpoint, or a name on the hub")
            folder, where, revision = local_copy(found), str(found), None
        return cls(
            location=where, revision=revision, files=tuple(files), fingerprint=fingerprint(folder, files)
        )

    def lies_in(self, folder: Path) -> bool:
        return _unchanged(folder, self.files, self.fingerprint) is not None

    def folder(self, *, whole: bool = False) -> Path:
        """The model on this node. Of one on the hub, only `files` are fetched unless `whole` is set."""
        if self.revision:
            return hub.download(self.location, self.revision, None if whole else self.files)
        if folder := _unchanged(location(self.location), self.files, self.fingerprint):
            return folder
        raise InputError(f"The policy's base model, {self.location}, is gone or has changed. Restore it.")


def _unchanged(folder: Path, patterns: Sequence[str], expected: str) -> Path | None:
    """The folder on this node, if it has the fingerprint."""
    if not folder.exists():
        return None
    copy = local_copy(folder)
    return copy if fingerprint(copy, patterns) == expected else None


# Plug-ins that were written for 0.1.0 import these names.
BaseModel = BaseModelRef
Overlay = FinetunedWeights
