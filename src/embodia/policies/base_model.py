"""The identity of the model that a policy started from, and where to find it again."""

import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from embodia.errors import InputError
from embodia.platform.files import existing, local_copy, location
from embodia.schema import Schema

_BYTES_HASHED = 1 << 16
_PLACES_HASHED = 16


def fingerprint(folder: Path, patterns: Sequence[str]) -> str:
    """Tells models apart wherever they lie, from a few samples of each file: they can be 128 GB."""
    digest = hashlib.sha256()
    for path in sorted(path for pattern in patterns for path in folder.glob(pattern) if path.is_file()):
        size = path.stat().st_size
        digest.update(f"{path.relative_to(folder)} {size}".encode())
        with path.open("rb") as file:
            for start in range(0, size, max(size // _PLACES_HASHED, _BYTES_HASHED)):
                file.seek(start)
                digest.update(file.read(_BYTES_HASHED))
    return digest.hexdigest()[:16]


class Overlay(Schema):
    """The trained tensors of an earlier checkpoint, which lie over the base model's."""

    location: str
    fingerprint: str

    @classmethod
    def at(cls, folder: Path) -> Self:
        return cls(location=str(folder), fingerprint=fingerprint(local_copy(folder), ["*.safetensors"]))

    def folder(self) -> Path:
        if Overlay.at(location(self.location)) != self:
            raise InputError(
                f"This policy started from {self.location}, which is gone or changed. Restore it."
            )
        return local_copy(location(self.location))


class BaseModel(Schema):
    location: str  # a folder, or a name on the Hugging Face hub
    revision: str | None = None  # the hub's commit
    files: tuple[str, ...]  # patterns of those that the policy reads
    fingerprint: str
    overlays: tuple[Overlay, ...] = ()  # oldest first

    @classmethod
    def find(cls, model: str, files: Sequence[str]) -> Self:
        if _is_hub_name(model):
            folder = _download(model, None, files)
            where, revision = model, folder.name
        else:
            found = existing(model, "a diffusers folder or a checkpoint, or a name on the hub")
            folder, where, revision = local_copy(found), str(found), None
        return cls(
            location=where, revision=revision, files=tuple(files), fingerprint=fingerprint(folder, files)
        )

    def lies_in(self, folder: Path) -> bool:
        return folder.exists() and fingerprint(local_copy(folder), self.files) == self.fingerprint

    def folder(self, *, whole: bool = False) -> Path:
        """The model on this node. Of one on the hub, only `files` are fetched unless `whole` is set."""
        if self.revision:
            return _download(self.location, self.revision, None if whole else self.files)
        if not self.lies_in(location(self.location)):
            raise InputError(f"The policy's base model, {self.location}, is gone or has changed. Restore it.")
        return local_copy(location(self.location))


def _is_hub_name(model: str) -> bool:
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model) or Path(model).exists():
        return False
    owner = Path(model).parent
    return not owner.is_dir() or owner.name == "nvidia"  # otherwise it is a mistyped path


def _download(name: str, revision: str | None, files: Sequence[str] | None) -> Path:
    """The hub's cache locks each file, so the ranks of a node fetch it once between them."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=list(files) if files else None))
    except Exception as error:  # the hub's errors share no base with its HTTP client's
        cause = (
            os.strerror(error.errno) if isinstance(error, OSError) and error.errno else type(error).__name__
        )
        raise InputError(
            f"{name} is not a folder here, and could not be fetched from the hub ({cause}). "
            "Check the name and the network; a gated model needs `hf auth login`."
        ) from error
