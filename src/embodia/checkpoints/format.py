"""This module defines the stored form of a trained policy: safetensors and JSON, with checksums.

step-00002000/
  checkpoint.json   the step, the policy's spec, how it was trained, and the checksums of policy/
  policy/weights/   the trained tensors, whole, in the precision that they compute in
  policy/ema/       their moving average, if the recipe keeps one
  resume/           each rank's rows of the master weights and the optimizer's state; pruned when old
"""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from pydantic import Field

from embodia.errors import InputError
from embodia.platform.storage.blocks import open_seekable
from embodia.platform.storage.copies import local_copy
from embodia.platform.storage.files import existing, inside, is_remote, read_stored
from embodia.policies import PolicySpec, Precision
from embodia.policies.base_model import FinetunedWeights, digest
from embodia.policies.lineage import PolicyRecord, Training
from embodia.schema import Schema

FOLDER = "checkpoints"  # in a run
MANIFEST = "checkpoint.json"
RESUME_MANIFEST = "resume/resume.json"
WEIGHTS = "policy/weights"
EMA = "policy/ema"

_STEP_FOLDER_PATTERN = "step-" + "[0-9]" * 8
# These keys of a manifest tell where and when a checkpoint was made, and not how it acts.
_KEYS_OUTSIDE_IDENTITY: Any = {
    "training": True,
    "policy": {
        "base": {"location": True, "overlays": {"__all__": {"location"}}},
        "robots": {"__all__": {"name"}},  # that of a data set's folder
    },
}


class Manifest(Schema):
    """A manifest describes a checkpoint's policy part. It is the contents of checkpoint.json."""

    version: int = 1
    step: int
    precision: Precision
    policy: PolicySpec
    training: Training | None = None
    sha256: dict[str, str] = Field(default_factory=dict)  # by path inside the checkpoint


class ResumeManifest(Schema):
    """This manifest describes a checkpoint's resume part, and is pruned with it."""

    version: int = 1
    sha256: dict[str, str]
    source: dict[str, Any] = Field(default_factory=dict)  # the state of the sample source
    ALWAYS_STORED = ("version",)


def checksum(path: Path) -> str:
    """Return a file's SHA-256, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint is the folder of one training step, on a disk or in an object store."""

    path: Path
    manifest: Manifest

    @classmethod
    def open(cls, path: Path) -> Self:
        """Read the manifest of the checkpoint at `path`. No tensor is read or checked."""
        return cls(path, read_stored(path / MANIFEST, Manifest))

    @property
    def step(self) -> int:
        """The number of optimizer steps that the policy was trained for."""
        return self.manifest.step

    @cached_property
    def identity(self) -> str:
        """A hash of the tensors and of how they act. A key that a later version adds does not change it."""
        values = self.manifest.model_dump(mode="json", exclude=_KEYS_OUTSIDE_IDENTITY, exclude_unset=True)
        return digest(values)

    @property
    def record(self) -> PolicyRecord:
        """The checkpoint's entry in the lineage of whatever is made from it."""
        return PolicyRecord(
            kind="checkpoint",
            location=str(self.path),
            identity=self.identity,
            step=self.step,
            base=self.manifest.policy.base,
            training=self.manifest.training,
        )

    @property
    def spec(self) -> PolicySpec:
        """The policy's spec. A base model that was made inside the run is found wherever the run is now."""
        spec = self.manifest.policy
        base_in_run = self.path.parent.parent / Path(spec.base.location).name
        if spec.base.revision or not spec.base.lies_in(base_in_run):
            return spec
        moved_base = spec.base.model_copy(update={"location": str(base_in_run)})
        return spec.model_copy(update={"base": moved_base})

    @property
    def _acting_part(self) -> str:
        """The folder to act with: the moving average if there is one, and otherwise the weights."""
        return EMA if any(name.startswith(EMA) for name in self.manifest.sha256) else WEIGHTS

    @property
    def trained(self) -> Path:
        """The folder of the tensors to act with, on this machine."""
        return local_copy(self.path / self._acting_part)

    def as_base(self) -> PolicySpec:
        """Return the spec of a policy that starts where this one ended."""
        self.verify()
        base = self.spec.base
        overlays = (*base.overlays, FinetunedWeights.at(self.path / self._acting_part))
        return self.spec.model_copy(update={"base": base.model_copy(update={"overlays": overlays})})

    def verify(self) -> None:
        """Refuse the checkpoint if a file of the tensors to act with is missing or damaged."""
        part = self._acting_part
        expected = {name: sha256 for name, sha256 in self.manifest.sha256.items() if name.startswith(part)}
        file = self.first_damaged(expected)
        if file:
            with suppress(FileNotFoundError):
                open_seekable(file).close()  # this names a Git LFS pointer, or the like
            raise InputError(
                f"{file} is missing or fails its checksum. Copy it again, or move {self.path.name} "
                "out of the run to go on with the other checkpoints."
            )

    def first_damaged(self, expected: Mapping[str, str]) -> Path | None:
        """Return the first file that is missing or lacks its `expected` checksum, or None.

        A store that fails to answer raises its error, as that says nothing about the file.
        """
        for name, sha256 in expected.items():
            with suppress(FileNotFoundError):
                if checksum(inside(self.path, name)) == sha256:
                    continue
            return self.path / name
        return None

    @property
    def seems_intact(self) -> bool:
        """Whether the policy part looks undamaged. Only files that are newer than the manifest are read."""
        files = {name: inside(self.path, name) for name in self.manifest.sha256}
        committed_at = (self.path / MANIFEST).stat().st_mtime
        suspect = {
            name: self.manifest.sha256[name]
            for name, file in files.items()
            if not file.is_file() or file.stat().st_mtime > committed_at
        }
        return not self.first_damaged(suspect)

    @property
    def resume_checksums(self) -> dict[str, str]:
        """The checksums of the resume part's files, by path inside the checkpoint."""
        return read_stored(self.path / RESUME_MANIFEST, ResumeManifest).sha256

    @property
    def source_state(self) -> dict[str, Any]:
        """The state of the run's sample source at this step."""
        return read_stored(self.path / RESUME_MANIFEST, ResumeManifest).source

    def resume_files(self, shard: int, shards: int) -> list[Path]:
        """Return the files that may hold rows of a shard: just one, unless `shards` has changed since."""
        files = [inside(self.path, name) for name in sorted(self.resume_checksums)]
        return [files[shard]] if len(files) == shards else files


def step_folder(run: Path, step: int) -> Path:
    """Return the folder in which a run keeps the checkpoint of a step."""
    return run / FOLDER / f"step-{step:08d}"


def folders(run: Path) -> list[Path]:
    """Return the folders of a run's committed checkpoints, oldest first."""
    if not (run / FOLDER).is_dir():
        return []
    candidates = sorted((run / FOLDER).iterdir(), key=lambda folder: folder.name)
    return [folder for folder in candidates if _is_committed(folder)]


def _is_committed(folder: Path) -> bool:
    if (folder / MANIFEST).exists():
        return True
    # On a disk, a step's folder gets its name only once it is whole, so this one has lost its manifest.
    return not is_remote(folder) and folder.match(_STEP_FOLDER_PATTERN)


def of_run(run: Path) -> list[Checkpoint]:
    """Return a run's checkpoints, oldest first."""
    return [Checkpoint.open(folder) for folder in folders(run)]


def at(path: Path) -> list[Checkpoint]:
    """Return the checkpoint at `path`, or those of the run there, oldest first. Anything else has none."""
    if not path.is_dir():
        return []
    if (path / MANIFEST).exists():
        return [Checkpoint.open(path)]
    return of_run(path.parent if path.name == FOLDER else path)


def find(name: str | Path) -> list[Checkpoint]:
    """Return what `at` does, and refuse a path that holds no checkpoint."""
    path = existing(name, "a checkpoint or a training run")
    checkpoints = at(path)
    if not checkpoints:
        raise InputError(
            f"{path} holds no checkpoint. Give the --out folder of `embodia train`, or one of its "
            "checkpoints."
        )
    return checkpoints
