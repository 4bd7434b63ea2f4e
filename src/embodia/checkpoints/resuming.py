"""Finds the checkpoint that a run goes on from. A damaged one is moved aside, and never deleted."""

from itertools import count
from pathlib import Path

import torch.distributed as dist

from embodia import checkpoints
from embodia.checkpoints import Checkpoint
from embodia.errors import InputError, NewerFormat
from embodia.platform.storage import folders

DAMAGED = "damaged"  # a folder in the run


def readable(run: Path) -> list[Checkpoint]:
    """Oldest first. One in a newer format is refused, and not taken for damaged."""
    found = []
    for folder in checkpoints.folders(run):
        try:
            found.append(Checkpoint.open(folder))
        except NewerFormat:
            raise
        except InputError:
            continue
    return found


def latest_intact(run: Path) -> tuple[Checkpoint | None, list[str]]:
    """Every rank calls it, and checks a share of the files. It also returns what ails each newer one."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    listed = [checkpoints.folders(run) if rank == 0 else []]
    dist.broadcast_object_list(listed)
    damaged: dict[Path, str] = {}
    for folder in reversed(listed[0]):
        faults: list[str | None] = [None] * ranks
        dist.all_gather_object(faults, _fault(folder, rank, ranks))
        if fault := next(filter(None, faults), None):
            damaged[folder] = fault
            continue
        for newer in damaged if rank == 0 else ():
            places = (run / DAMAGED / f"{newer.name}{f'-{n}' * (n > 1)}" for n in count(1))
            folders.move(newer, next(place for place in places if not place.exists()))
        return Checkpoint.open(folder), list(damaged.values())
    if damaged:
        raise InputError(
            f"No checkpoint of {run} can be resumed: {next(iter(damaged.values()))} Restore it from a copy, "
            "or give an intact one as --model to a run in a new folder."
        )
    return None, []


def _fault(folder: Path, rank: int, ranks: int) -> str | None:
    try:
        checkpoint = Checkpoint.open(folder)
        expected = list((checkpoint.manifest.sha256 | checkpoint.resume_checksums).items())
    except NewerFormat:
        raise
    except InputError as error:
        if isinstance(cause := error.__cause__, OSError) and not isinstance(cause, FileNotFoundError):
            raise cause from None  # the store failed, not the checkpoint
        return f"{folder} has no resume part, or a manifest that cannot be read."
    file = checkpoint.first_damaged(dict(expected[rank::ranks]))
    return f"{file} is missing or fails its checksum." if file else None
