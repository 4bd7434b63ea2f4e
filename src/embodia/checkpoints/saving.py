"""Writes a checkpoint from all ranks, while training goes on. It appears whole or not at all."""

import copy
import errno
import os
import time
import uuid
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from embodia.checkpoints import format as checkpoints
from embodia.checkpoints.format import Manifest, ResumeManifest
from embodia.errors import InputError
from embodia.platform.storage import files
from embodia.platform.tensors import local_rows, save_pieces
from embodia.schema import stable_dump

_BYTES_PER_FILE = 2 * 10**9
_RESUMABLE_KEPT = 2
_SECONDS_BETWEEN_TRIES = 10
_FOR_THE_USER_TO_MEND = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS)
_SCRATCH = ".checkpoint-{}.partial"

type _Contents = dict[str, dict[str, tuple[int, Tensor]]]  # by file and name: a first row, and rows


@dataclass(frozen=True)
class _Pending:
    manifest: Manifest
    folder: Path
    checksums: Future[dict[str, str]]
    source_state: Mapping[str, Any]


class Saver:
    """Every rank calls its methods at the same steps. Of HSDP's replicas, only the first `writes`."""

    def __init__(
        self, run: Path, parameters: Mapping[str, Tensor], dtypes: Mapping[str, torch.dtype], writes: bool
    ) -> None:
        """`dtypes` has the policy's own parameters, with what each computes in. Others only resume."""
        self._run, self._parameters, self._dtypes, self._writes = run, parameters, dtypes, writes
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="saver")
        self._pending: _Pending | None = None

    @property
    def writing(self) -> bool:
        return self._pending is not None and not self._pending.checksums.done()

    def begin(
        self, manifest: Manifest, state: Mapping[str, Mapping[str, Tensor]], source_state: Mapping[str, Any]
    ) -> None:
        """`state` has this rank's rows of each parameter by kind: "weights", "ema" and the optimizer's.

        It returns once they are copied to the host.
        """
        self.commit()
        folder = [self._fresh_folder(manifest.step) if dist.get_rank() == 0 else self._run]
        dist.broadcast_object_list(folder)
        contents = self._snapshot(state) if self._writes else {}
        checksums = self._thread.submit(_write, folder[0], contents)
        self._pending = _Pending(manifest, folder[0], checksums, copy.deepcopy(source_state))

    def commit(self) -> None:
        """Waits for every rank's files, if a checkpoint is under way, and makes it count."""
        if (pending := self._pending) is None:
            return
        self._pending = None
        gathered: list[dict[str, str]] = [{}] * dist.get_world_size()
        dist.all_gather_object(gathered, pending.checksums.result())
        if dist.get_rank() != 0:
            return
        sums = dict(sorted(item for some in gathered for item in some.items()))
        resume = {name: sums.pop(name) for name in list(sums) if name.startswith("resume/")}
        folder = pending.folder
        files.write_json(
            folder / checkpoints.RESUME_MANIFEST,
            stable_dump(ResumeManifest(sha256=resume, source=dict(pending.source_state))),
        )
        files.write_json(folder / checkpoints.MANIFEST, pending.manifest.model_copy(update={"sha256": sums}))
        if not files.is_remote(folder):
            for name in (checkpoints.RESUME_MANIFEST, checkpoints.MANIFEST):
                _flush(folder / name)
            (self._run / checkpoints.FOLDER).mkdir(exist_ok=True)
            _flush(folder.rename(checkpoints.place(self._run, pending.manifest.step)).parent)
        self._thread.submit(_prune, self._run)

    def close(self) -> None:
        self.commit()
        self._thread.shutdown()
        dist.barrier()

    def _fresh_folder(self, step: int) -> Path:
        """An object store cannot rename, so there the files go in place, and the manifest commits them."""
        if files.is_remote(self._run):
            files.remove(checkpoints.place(self._run, step))
            return checkpoints.place(self._run, step)
        for abandoned in list(self._run.glob(_SCRATCH.format("*"))):
            self._thread.submit(files.remove, abandoned)
        return self._run / _SCRATCH.format(uuid.uuid4().hex[:8])  # a rank that was given up may still write

    def _snapshot(self, state: Mapping[str, Mapping[str, Tensor]]) -> _Contents:
        """For the policy part, the ranks take turns to own a file of whole tensors."""
        parameters, rank = self._parameters, dist.get_rank()
        contents: _Contents = {
            f"resume/rank-{rank:05d}.safetensors": {
                f"{kind}/{name}": (local_rows(parameters[name]).start, rows.to("cpu", copy=True))
                for kind, tensors in state.items()
                for name, rows in tensors.items()
            }
        }
        parts = [(checkpoints.WEIGHTS, "weights"), *([(checkpoints.EMA, "ema")] if "ema" in state else [])]
        wanted = [(*part, *file) for part in parts for file in enumerate(self._files())]
        for turn, (folder, kind, number, names) in enumerate(wanted):
            for name in names:
                whole, owners = _gather(state[kind][name].to(self._dtypes[name]), parameters[name])
                if turn % owners == rank:
                    file = contents.setdefault(f"{folder}/part-{number:05d}.safetensors", {})
                    file[name] = 0, whole.to("cpu", copy=True)
        return contents

    def _files(self) -> Iterator[list[str]]:
        names: list[str] = []
        size = 0
        for name, dtype in self._dtypes.items():
            if size >= _BYTES_PER_FILE:
                yield names
                names, size = [], 0
            names.append(name)
            size += self._parameters[name].numel() * dtype.itemsize
        yield names


def _gather(rows: Tensor, like: Tensor) -> tuple[Tensor, int]:
    """The whole tensor, and how many ranks now have it."""
    if not isinstance(like, DTensor):
        return rows, 1
    sharded = DTensor.from_local(
        rows, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )
    return sharded.full_tensor(), like.device_mesh.size()


def _write(folder: Path, contents: _Contents) -> dict[str, str]:
    return {name: _write_file(folder / name, contents.pop(name)) for name in list(contents)}


def _write_file(path: Path, pieces: Mapping[str, tuple[int, Tensor]], tries: int = 3) -> str:
    try:
        with files.replacing(path) as scratch:
            save_pieces(scratch, pieces)
            _flush(scratch)
            return checkpoints.checksum(scratch)
    except OSError as error:
        if error.errno in _FOR_THE_USER_TO_MEND:
            raise InputError(
                f"Writing {path} failed ({error.strerror}). Free some space or mend the cause, "
                "then run the same command: it goes on from the last checkpoint."
            ) from error
        if tries == 1:
            raise
    time.sleep(_SECONDS_BETWEEN_TRIES)
    return _write_file(path, pieces, tries - 1)


def _flush(path: Path) -> None:
    """Without it, a power cut could keep the rename and lose the bytes."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _prune(run: Path) -> None:
    for folder in checkpoints.folders(run)[:-_RESUMABLE_KEPT]:
        (folder / checkpoints.RESUME_MANIFEST).unlink(missing_ok=True)
        files.remove(folder / "resume")
