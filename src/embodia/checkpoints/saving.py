"""Writes a checkpoint from all ranks at once. It appears whole or not at all."""

import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor

from embodia import checkpoints
from embodia.checkpoints import Manifest, ResumeManifest
from embodia.platform.files import write_json
from embodia.platform.tensors import local_rows, save_pieces

_BYTES_PER_FILE = 2 * 10**9
_RESUMABLE_KEPT = 2


def save(
    run: Path,
    manifest: Manifest,
    parameters: Mapping[str, Tensor],
    state: Mapping[str, Mapping[str, Tensor]],
    dtypes: Mapping[str, torch.dtype],
) -> None:
    """`state` has this rank's rows of each parameter by kind: "weights", "ema" and the optimizer's.

    `dtypes` is what each parameter computes in. The manifest's checksums are filled in here.
    """
    rank, scratch = dist.get_rank(), run / ".checkpoint.partial"
    if rank == 0:
        shutil.rmtree(scratch, ignore_errors=True)
        (scratch / "resume").mkdir(parents=True)
    dist.barrier()

    written = []
    for kind, folder in (("weights", checkpoints.WEIGHTS), ("ema", checkpoints.EMA)):
        if kind in state:
            written += _save_whole(scratch / folder, parameters, state[kind], dtypes)
    written.append(scratch / f"resume/rank-{rank:05d}.safetensors")
    pieces = {
        f"{kind}/{name}": (local_rows(parameters[name]), rows)
        for kind, tensors in state.items()
        for name, rows in tensors.items()
    }
    save_pieces(written[-1], pieces)

    gathered: list[dict[str, str]] = [{} for _ in range(dist.get_world_size())]
    dist.all_gather_object(
        gathered, {str(file.relative_to(scratch)): checkpoints.checksum(file) for file in written}
    )
    if rank == 0:
        sums = dict(sorted(item for some in gathered for item in some.items()))
        resume = {name: sums.pop(name) for name in list(sums) if name.startswith("resume/")}
        write_json(scratch / checkpoints.RESUME_MANIFEST, ResumeManifest(sha256=resume))
        write_json(scratch / checkpoints.MANIFEST, manifest.model_copy(update={"sha256": sums}))
        (run / checkpoints.FOLDER).mkdir(exist_ok=True)
        scratch.rename(run / checkpoints.FOLDER / f"step-{manifest.step:08d}")
        _prune(run)
    dist.barrier()


def _save_whole(
    folder: Path,
    parameters: Mapping[str, Tensor],
    rows: Mapping[str, Tensor],
    dtypes: Mapping[str, torch.dtype],
) -> list[Path]:
    """The ranks take turns to own a file, and write after gathering, so that none waits on a disk."""
    mine: dict[Path, dict[str, Tensor]] = {}
    for number, names in enumerate(_files(parameters, dtypes)):
        for name in names:
            whole = _gather(rows[name].to(dtypes[name]), parameters[name])
            if number % dist.get_world_size() == dist.get_rank():
                mine.setdefault(folder / f"part-{number:05d}.safetensors", {})[name] = whole.cpu()
    folder.mkdir(parents=True, exist_ok=True)
    for path, tensors in mine.items():
        save_file(tensors, path)
    return list(mine)


def _files(parameters: Mapping[str, Tensor], dtypes: Mapping[str, torch.dtype]) -> Iterator[list[str]]:
    names, size = [], 0
    for name, parameter in parameters.items():
        names.append(name)
        size += parameter.numel() * dtypes[name].itemsize
        if size >= _BYTES_PER_FILE:
            yield names
            names, size = [], 0
    yield names


def _gather(rows: Tensor, like: Tensor) -> Tensor:
    if not isinstance(like, DTensor):
        return rows
    return DTensor.from_local(
        rows, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    ).full_tensor()


def _prune(run: Path) -> None:
    for manifest in sorted(run.glob(f"{checkpoints.FOLDER}/*/{checkpoints.RESUME_MANIFEST}"))[
        :-_RESUMABLE_KEPT
    ]:
        manifest.unlink()
        shutil.rmtree(manifest.parent)
