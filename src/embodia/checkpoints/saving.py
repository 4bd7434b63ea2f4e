"""This module writes a checkpoint from all ranks while training goes on. It appears whole or not at all."""

import copy
import errno
import os
import time
import uuid
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from embodia.checkpoints import format as checkpoints
from embodia.checkpoints.format import Manifest, ResumeManifest
from embodia.errors import InputError
from embodia.platform.cluster.ranks import from_all_ranks, from_first_rank
from embodia.platform.storage import files
from embodia.platform.tensors import gather_rows, local_rows, save_pieces
from embodia.schema import stable_dump

_BYTES_PER_FILE = 2 * 10**9
_RESUMABLE_KEPT = 2  # the newest checkpoints, which keep their resume part
_WRITE_TRIES = 3
_SECONDS_BETWEEN_TRIES = 10
_ERRORS_FOR_THE_USER = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS)  # never retried
_SCRATCH = ".checkpoint-{}.partial"

type _State = Mapping[str, Mapping[str, Tensor]]  # by kind and parameter: this rank's rows
type _Pieces = dict[str, tuple[int, Tensor]]  # by tensor: the index of a first row, and the rows from there
type _Contents = dict[str, _Pieces]  # by file


@dataclass(frozen=True)
class _Pending:
    """A pending checkpoint has been begun, and is not committed yet."""

    manifest: Manifest
    folder: Path
    checksums: Future[dict[str, str]]  # of this rank's files, once they are written
    source_state: Mapping[str, Any]


class Saver:
    """The saver writes a run's checkpoints in a thread. Every rank calls its methods at the same steps."""

    def __init__(
        self, run: Path, parameters: Mapping[str, Tensor], dtypes: Mapping[str, torch.dtype], writes: bool
    ) -> None:
        """Prepare to save `parameters`. Of HSDP's replicas, only the ranks of the first set `writes`.

        `dtypes` names the policy's own parameters, each with the dtype that it computes in. Any other
        parameter is stored only for resuming.
        """
        self._run = run
        self._parameters = parameters
        self._dtypes = dtypes
        self._writes = writes
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="saver")
        self._pending: _Pending | None = None

    @property
    def writing(self) -> bool:
        """Whether this rank is still writing files, so that `commit` would have to wait."""
        return self._pending is not None and not self._pending.checksums.done()

    def begin(self, manifest: Manifest, state: _State, source_state: Mapping[str, Any]) -> None:
        """Commit any earlier checkpoint and start the next. Return once its tensors are copied to the host.

        `state` has this rank's rows of each parameter by kind: "weights", "ema" and the optimizer's.
        """
        self.commit()
        folder = from_first_rank(self._fresh_folder(manifest.step) if dist.get_rank() == 0 else self._run)
        contents: _Contents = {}
        if self._writes:
            contents = self._resume_part(state) | self._policy_part(state)
        checksums = self._thread.submit(_write, folder, contents)
        self._pending = _Pending(manifest, folder, checksums, copy.deepcopy(source_state))

    def commit(self) -> None:
        """Wait for every rank's files, if a checkpoint is under way, and add it to the run."""
        pending = self._pending
        if pending is None:
            return
        self._pending = None
        by_rank = from_all_ranks(pending.checksums.result())
        if dist.get_rank() != 0:
            return
        checksums = dict(sorted(item for rank_checksums in by_rank for item in rank_checksums.items()))
        _write_manifests(pending, checksums)
        if not files.is_remote(pending.folder):
            self._move_into_place(pending)
        self._thread.submit(_prune, self._run)

    def close(self) -> None:
        """Commit the last checkpoint, and wait until every rank has finished."""
        self.commit()
        self._thread.shutdown()
        dist.barrier()

    def _fresh_folder(self, step: int) -> Path:
        """Return the folder to write a checkpoint in, and clear away those of earlier attempts.

        An object store cannot rename, so there the files go in place, and the manifest commits them.
        """
        if files.is_remote(self._run):
            folder = checkpoints.step_folder(self._run, step)
            files.remove(folder)
            return folder
        for abandoned in list(self._run.glob(_SCRATCH.format("*"))):
            self._thread.submit(files.remove, abandoned)
        # The name is new each time, because a rank that was given up for lost may still be writing.
        return self._run / _SCRATCH.format(uuid.uuid4().hex[:8])

    def _move_into_place(self, pending: _Pending) -> None:
        """Commit a checkpoint on a disk, by giving its folder the step's name."""
        for name in (checkpoints.RESUME_MANIFEST, checkpoints.MANIFEST):
            _flush(pending.folder / name)
        (self._run / checkpoints.FOLDER).mkdir(exist_ok=True)
        committed = pending.folder.rename(checkpoints.step_folder(self._run, pending.manifest.step))
        _flush(committed.parent)

    def _resume_part(self, state: _State) -> _Contents:
        """Copy this rank's rows of the whole state to the host, as one file."""
        pieces: _Pieces = {}
        for kind, tensors in state.items():
            for name, rows in tensors.items():
                first_row = local_rows(self._parameters[name]).start
                pieces[f"{kind}/{name}"] = (first_row, rows.to("cpu", copy=True))
        return {f"resume/rank-{dist.get_rank():05d}.safetensors": pieces}

    def _policy_part(self, state: _State) -> _Contents:
        """Gather the policy's tensors whole, and copy to the host those of the files that this rank writes.

        The ranks take the files in turn.
        """
        folders = {"weights": checkpoints.WEIGHTS}
        if "ema" in state:
            folders["ema"] = checkpoints.EMA
        rank = dist.get_rank()
        contents: _Contents = {}
        for turn, (kind, (number, names)) in enumerate(product(folders, enumerate(self._names_by_file()))):
            file = f"{folders[kind]}/part-{number:05d}.safetensors"
            for name in names:
                whole, ranks = gather_rows(state[kind][name].to(self._dtypes[name]), self._parameters[name])
                if turn % ranks == rank:
                    contents.setdefault(file, {})[name] = (0, whole.to("cpu", copy=True))
        return contents

    def _names_by_file(self) -> Iterator[list[str]]:
        """Split the policy's parameters into files of about `_BYTES_PER_FILE`."""
        names: list[str] = []
        size = 0
        for name, dtype in self._dtypes.items():
            if size >= _BYTES_PER_FILE:
                yield names
                names = []
                size = 0
            names.append(name)
            size += self._parameters[name].numel() * dtype.itemsize
        yield names


def _write_manifests(pending: _Pending, checksums: Mapping[str, str]) -> None:
    """Write both manifests. The policy's comes last, as in an object store it commits the checkpoint."""
    resume_checksums = {name: sha256 for name, sha256 in checksums.items() if name.startswith("resume/")}
    policy_checksums = {name: sha256 for name, sha256 in checksums.items() if name not in resume_checksums}
    resume_manifest = ResumeManifest(sha256=resume_checksums, source=dict(pending.source_state))
    files.write_json(pending.folder / checkpoints.RESUME_MANIFEST, stable_dump(resume_manifest))
    manifest = pending.manifest.model_copy(update={"sha256": policy_checksums})
    files.write_json(pending.folder / checkpoints.MANIFEST, manifest)


def _write(folder: Path, contents: _Contents) -> dict[str, str]:
    """Write the files and return their checksums. Each leaves `contents` as it goes, to free its memory."""
    return {name: _write_file(folder / name, contents.pop(name)) for name in list(contents)}


def _write_file(path: Path, pieces: _Pieces, tries: int = _WRITE_TRIES) -> str:
    """Write one file and return its checksum. Try again after an error that may pass."""
    try:
        with files.replacing(path) as scratch:
            save_pieces(scratch, pieces)
            _flush(scratch)
            return checkpoints.checksum(scratch)
    except OSError as error:
        if error.errno in _ERRORS_FOR_THE_USER:
            raise InputError(
                f"Writing {path} failed ({error.strerror}). Free some space or mend the cause, "
                "then run the same command: it goes on from the last checkpoint."
            ) from error
        if tries == 1:
            raise
    time.sleep(_SECONDS_BETWEEN_TRIES)
    return _write_file(path, pieces, tries - 1)


def _flush(path: Path) -> None:
    """Force a file or folder onto the disk. Otherwise a power cut could keep a rename and lose the bytes."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _prune(run: Path) -> None:
    """Delete the resume part of all but the newest checkpoints."""
    for folder in checkpoints.folders(run)[:-_RESUMABLE_KEPT]:
        (folder / checkpoints.RESUME_MANIFEST).unlink(missing_ok=True)
        files.remove(folder / "resume")
