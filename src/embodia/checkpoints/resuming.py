"""This module finds the checkpoint that a run resumes from. A damaged one is moved aside, never deleted."""

from pathlib import Path

from embodia import checkpoints
from embodia.checkpoints import Checkpoint
from embodia.errors import InputError, NewerFormat
from embodia.platform.storage import folders

DAMAGED = "damaged"  # a folder in the run


def readable(run: Path) -> list[Checkpoint]:
    """Return the checkpoints of a run whose manifests can be read, oldest first.

    One in a newer format is refused, and not taken for damaged.
    """
    opened = []
    for folder in checkpoints.folders(run):
        try:
            opened.append(Checkpoint.open(folder))
        except NewerFormat:
            raise
        except InputError:
            continue
    return opened


def latest_intact(run: Path) -> tuple[Checkpoint | None, list[str]]:
    """Return the newest checkpoint that can be resumed, if any, and what is wrong with each newer one.

    Every rank calls it, and checks a share of the files. If all checkpoints are damaged, none is moved.
    """
    import torch.distributed as dist

    from embodia.platform.cluster.ranks import from_all_ranks, from_first_rank

    is_first_rank = dist.get_rank() == 0
    damaged: dict[Path, str] = {}
    for folder in reversed(from_first_rank(checkpoints.folders(run) if is_first_rank else [])):
        by_rank = from_all_ranks(_damage(folder, dist.get_rank(), dist.get_world_size()))
        damage = next(filter(None, by_rank), None)
        if damage:
            damaged[folder] = damage
            continue
        if is_first_rank:
            for newer in damaged:
                _move_aside(run, newer)
        return Checkpoint.open(folder), list(damaged.values())
    if damaged:
        raise InputError(
            f"No checkpoint of {run} can be resumed: {next(iter(damaged.values()))} Restore it from a copy, "
            "or give an intact one as --model to a run in a new folder."
        )
    return None, []


def _damage(folder: Path, rank: int, ranks: int) -> str | None:
    """Check one rank's share of a checkpoint's files, and return a sentence about any damage."""
    try:
        checkpoint = Checkpoint.open(folder)
        checksums = list((checkpoint.manifest.sha256 | checkpoint.resume_checksums).items())
    except NewerFormat:
        raise
    except InputError as error:
        cause = error.__cause__
        if isinstance(cause, OSError) and not isinstance(cause, FileNotFoundError):
            raise cause from None  # the store failed, not the checkpoint
        return f"{folder} has no resume part, or a manifest that cannot be read."
    file = checkpoint.first_damaged(dict(checksums[rank::ranks]))
    return f"{file} is missing or fails its checksum." if file else None


def _move_aside(run: Path, folder: Path) -> None:
    """Move a damaged checkpoint out of the way, with a number if the same step was damaged before."""
    destination = run / DAMAGED / folder.name
    number = 1
    while destination.exists():
        number += 1
        destination = run / DAMAGED / f"{folder.name}-{number}"
    folders.move(folder, destination)
