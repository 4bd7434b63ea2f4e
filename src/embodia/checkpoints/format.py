"""The stored form of a trained policy: safetensors and JSON, with checksums.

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
from embodia.platform.storage.files import existing, inside, is_remote, local_copy, read_stored
from embodia.policies import PolicySpec, Precision
from embodia.policies.base_model import FinetunedWeights, digest
from embodia.policies.lineage import PolicyRecord, Training
from embodia.schema import Schema

FOLDER = "checkpoints"  # in a run
MANIFEST = "checkpoint.json"
RESUME_MANIFEST = "resume/resume.json"
WEIGHTS, EMA = "policy/weights", "policy/ema"


_CIRCUMSTANCES: Any = {  # of a manifest: they tell where and when it was made, and not what it does
    "training": True,
    "policy": {
        "base": {"location": True, "overlays": {"__all__": {"location"}}},
        "robots": {"__all__": {"name"}},  # that of a data set's folder
    },
}


class Manifest(Schema):
    version: int = 1
    step: int
    precision: Precision
    policy: PolicySpec
    training: Training | None = None
    sha256: dict[str, str] = Field(default_factory=dict)


class ResumeManifest(Schema):
    version: int = 1
    sha256: dict[str, str]
    source: dict[str, Any] = Field(default_factory=dict)  # the state of the sample source
    ALWAYS_STORED = ("version",)


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: Manifest

    @classmethod
    def open(cls, path: Path) -> Self:
        return cls(path, read_stored(path / MANIFEST, Manifest))

    @property
    def step(self) -> int:
        return self.manifest.step

    @cached_property
    def identity(self) -> str:
        """Of its tensors and how they act. A key that a later version adds does not change it."""
        return digest(self.manifest.model_dump(mode="json", exclude=_CIRCUMSTANCES, exclude_unset=True))

    @property
    def record(self) -> PolicyRecord:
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
        """A base model that was made inside the run has moved with it."""
        spec = self.manifest.policy
        beside = self.path.parent.parent / Path(spec.base.location).name
        if spec.base.revision or not spec.base.lies_in(beside):
            return spec
        return spec.model_copy(update={"base": spec.base.model_copy(update={"location": str(beside)})})

    @property
    def _acting_part(self) -> str:
        return EMA if any(name.startswith(EMA) for name in self.manifest.sha256) else WEIGHTS

    @property
    def trained(self) -> Path:
        """The folder of the tensors to act with, on this machine."""
        return local_copy(self.path / self._acting_part)

    def as_base(self) -> PolicySpec:
        """The spec of a policy that starts where this one ended."""
        self.verify()
        base = self.spec.base
        overlays = (*base.overlays, FinetunedWeights.at(self.path / self._acting_part))
        return self.spec.model_copy(update={"base": base.model_copy(update={"overlays": overlays})})

    def verify(self) -> None:
        """Checks the tensors to act with."""
        expected = {n: s for n, s in self.manifest.sha256.items() if n.startswith(self._acting_part)}
        if file := self.first_damaged(expected):
            raise InputError(
                f"{file} is missing or fails its checksum. Copy it again, or move {self.path.name} "
                "out of the run to go on with the other checkpoints."
            )

    def first_damaged(self, expected: Mapping[str, str]) -> Path | None:
        """A store that fails to answer raises its error: that says nothing about the file."""
        for name, sha256 in expected.items():
            with suppress(FileNotFoundError):
                if checksum(inside(self.path, name)) == sha256:
                    continue
            return self.path / name
        return None

    @property
    def seems_intact(self) -> bool:
        """It reads only those files of the policy part that changed after the manifest was written."""
        files = {name: inside(self.path, name) for name in self.manifest.sha256}
        committed = (self.path / MANIFEST).stat().st_mtime
        changed = [n for n, file in files.items() if not file.is_file() or file.stat().st_mtime > committed]
        return not self.first_damaged({name: self.manifest.sha256[name] for name in changed})

    @property
    def resume_checksums(self) -> dict[str, str]:
        return read_stored(self.path / RESUME_MANIFEST, ResumeManifest).sha256

    @property
    def source_state(self) -> dict[str, Any]:
        """The state of the run's sample source at this step."""
        return read_stored(self.path / RESUME_MANIFEST, ResumeManifest).source

    def resume_files(self, shard: int, shards: int) -> list[Path]:
        """Those that may hold rows of a shard. Only one does, if the number of shards has not changed."""
        found = [inside(self.path, name) for name in sorted(self.resume_checksums)]
        return [found[shard]] if len(found) == shards else found


def place(run: Path, step: int) -> Path:
    return run / FOLDER / f"step-{step:08d}"


def folders(run: Path) -> list[Path]:
    """Of the committed checkpoints, oldest first."""
    if not (run / FOLDER).is_dir():
        return []
    found = sorted((run / FOLDER).iterdir(), key=lambda folder: folder.name)
    # On a disk, a step's folder has its name only once it is whole.
    return [
        f for f in found if (f / MANIFEST).exists() or (not is_remote(f) and f.match("step-" + "[0-9]" * 8))
    ]


def of_run(run: Path) -> list[Checkpoint]:
    """Oldest first."""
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
    found = at(path)
    if not found:
        raise InputError(
            f"{path} holds no checkpoint. Give the --out folder of `embodia train`, or one of its "
            "checkpoints."
        )
    return found
