"""This module identifies the model that a policy started from, and finds it again."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from embodia.errors import InputError
from embodia.platform.storage import hub, stand_ins
from embodia.platform.storage.copies import local_copy
from embodia.platform.storage.files import existing, location
from embodia.schema import Schema

_HEX_DIGITS = 16  # of a digest or a fingerprint
_SAMPLES_PER_FILE = 16
_BYTES_PER_SAMPLE = 1 << 16
_TENSOR_FILES = ("*.safetensors",)

# These are the hub's models that this process has fetched, by name, commit and files. Asking again would show
# another progress bar, and might need the network.
_fetched: dict[tuple[str, str, tuple[str, ...] | None], Path] = {}


def digest(value: Any) -> str:
    """Return a short hash of a JSON value, which does not depend on the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:_HEX_DIGITS]


def fingerprint(folder: Path, patterns: Sequence[str]) -> str:
    """Return a hash of the files that match `patterns`, which stays the same when the folder moves.

    A model can take 128 GB, so only each file's name, its size and a few samples of its bytes are hashed.
    """
    hasher = hashlib.sha256()
    for path in sorted(path for pattern in patterns for path in folder.glob(pattern) if not path.is_dir()):
        stand_ins.check_local(path)
        size = path.stat().st_size
        hasher.update(f"{path.relative_to(folder)} {size}".encode())
        stride = max(size // _SAMPLES_PER_FILE, _BYTES_PER_SAMPLE)
        with path.open("rb") as file:
            for start in range(0, size, stride):
                file.seek(start)
                hasher.update(file.read(_BYTES_PER_SAMPLE))
    return hasher.hexdigest()[:_HEX_DIGITS]


class FinetunedWeights(Schema):
    """This reference names an earlier checkpoint's trained tensors, which replace the base model's."""

    location: str  # the folder that holds the tensors
    fingerprint: str  # a hash of their files, which shows if they have changed
    ALWAYS_STORED = ()

    @classmethod
    def at(cls, folder: Path) -> Self:
        """Return a reference to the safetensors files in `folder`."""
        return cls(location=str(folder), fingerprint=fingerprint(local_copy(folder), _TENSOR_FILES))

    def folder(self) -> Path:
        """Return the tensors' folder on this node. Raise `InputError` if they are gone or have changed."""
        folder = _local_copy_if_unchanged(location(self.location), _TENSOR_FILES, self.fingerprint)
        if folder is None:
            raise InputError(
                f"This policy started from {self.location}, which is gone or changed. Restore it."
            )
        return folder


class BaseModelRef(Schema):
    """This reference names the weights that a policy started from, so that checkpoints need not copy them."""

    location: str  # a folder, or a name on the Hugging Face hub
    revision: str | None = None  # the hub's commit
    files: tuple[str, ...]  # patterns of the files that the policy reads
    fingerprint: str  # a hash of those files, which shows if they have changed
    overlays: tuple[FinetunedWeights, ...] = ()  # oldest first
    ALWAYS_STORED = ("revision", "overlays")

    @classmethod
    def find(cls, model: str, files: Sequence[str]) -> Self:
        """Return a reference to a folder or to a model on the hub, whose `files` are then downloaded."""
        if hub.is_hub_name(model):
            folder = hub.download(model, None, files)
            where = model
            revision = folder.name
            _fetched[model, revision, tuple(files)] = folder
        else:
            path = existing(model, "a model's folder or a checkpoint, or a name on the hub")
            folder = local_copy(path)
            where = str(path)
            revision = None
        return cls(
            location=where, revision=revision, files=tuple(files), fingerprint=fingerprint(folder, files)
        )

    def lies_in(self, folder: Path) -> bool:
        """Tell whether `folder` holds this model."""
        return _local_copy_if_unchanged(folder, self.files, self.fingerprint) is not None

    def folder(self, *, whole: bool = False) -> Path:
        """Return the model's folder on this node. The hub gives only `files`, unless `whole` is set."""
        if self.revision:
            return _fetch_once(self.location, self.revision, None if whole else self.files)
        folder = _local_copy_if_unchanged(location(self.location), self.files, self.fingerprint)
        if folder is None:
            raise InputError(f"The policy's base model, {self.location}, is gone or has changed. Restore it.")
        return folder


def _fetch_once(name: str, commit: str, files: tuple[str, ...] | None) -> Path:
    key = (name, commit, files)
    if key not in _fetched or not _fetched[key].is_dir():
        _fetched[key] = hub.download(name, commit, files)
    return _fetched[key]


def _local_copy_if_unchanged(folder: Path, patterns: Sequence[str], expected: str) -> Path | None:
    if not folder.exists():
        return None
    copy = local_copy(folder)
    return copy if fingerprint(copy, patterns) == expected else None


# Plug-ins that were written for 0.1.0 import these names.
BaseModel = BaseModelRef
Overlay = FinetunedWeights
